"""The command line's own streams and signals: what it prints, and what it passes on."""
