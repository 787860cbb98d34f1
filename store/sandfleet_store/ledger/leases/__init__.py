"""Workers, their leases, and the attempts that run under them."""
