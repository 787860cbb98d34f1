"""A VM's network: its namespace, its gateway, the package cache, and which addresses they may reach."""
