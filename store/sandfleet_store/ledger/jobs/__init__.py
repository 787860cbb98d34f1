"""Jobs and sandboxes as their owners see them, from submit to removal."""
