"""The embedded fleet: a private Redis, one server and one worker, started for the user."""
