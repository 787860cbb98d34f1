"""The attempt of a template build."""
