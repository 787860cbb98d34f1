"""What every request passes through: authentication, limits, fair turns and error answers."""
