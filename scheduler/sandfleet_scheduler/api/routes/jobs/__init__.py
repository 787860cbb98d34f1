"""The routes about jobs."""
