"""Serves requests inside the containers of a Compose stack, as `docker exec` would but without its delay."""
