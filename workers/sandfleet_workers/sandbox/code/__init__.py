"""Cells of code that share state: their contexts, and the kernels that run them in the guest."""
