"""A Compose project as `docker compose config` prints it. Compose has said what the files mean by then."""
