"""Handles on sandboxes, and on the processes, files and cells of code in them."""
