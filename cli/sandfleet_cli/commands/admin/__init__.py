"""The commands for whoever runs a fleet or a tenant."""
