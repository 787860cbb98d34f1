"""The routes about sandboxes."""
