"""Paths, headers and signatures, which both ends of a request must read alike."""
