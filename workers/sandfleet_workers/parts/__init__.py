"""The files that snapshots, templates and build steps consist of: on this host, and to and from the store."""
