"""Confines the programs that a guest can influence: its VMM, and the tools that read its disk."""
