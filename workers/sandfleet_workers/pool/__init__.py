"""Warm VMs, the images that they start from, and the demand for them."""
