"""E2B's template builder, as builds of ours, and its view of their versions and tags."""
