"""Requests that come with a preview URL or an artifact link, and with no token."""
