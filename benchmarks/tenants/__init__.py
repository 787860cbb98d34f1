"""One tenant does all that it can to a fleet, beside a quiet one."""
