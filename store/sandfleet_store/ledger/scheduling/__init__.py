"""The backlog and the state of the fleet, as the scheduler reads and changes them."""
