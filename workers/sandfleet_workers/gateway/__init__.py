"""The only way out of a VM."""
