"""Packs local files, checkouts and images for upload, and writes downloads safely."""
