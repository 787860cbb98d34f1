"""The attempt of a sandbox, its processes and files, and the endpoint at which servers reach them."""
