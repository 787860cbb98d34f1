"""What E2B serves from inside a sandbox, for its access token: processes, files and the interpreter."""
