"""Which objects hold snapshots, templates and uploads, and what still needs them."""
