"""`verify`: find the records whose bytes are missing or damaged."""
