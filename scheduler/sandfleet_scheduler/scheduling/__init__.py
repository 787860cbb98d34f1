"""What every server does in the background: placement, preemption, recovery and retention."""
