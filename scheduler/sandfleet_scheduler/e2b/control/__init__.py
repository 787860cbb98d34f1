"""E2B's control API, which takes an API key: sandboxes, snapshots and templates."""
