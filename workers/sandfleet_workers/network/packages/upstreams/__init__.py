"""Where each registry's upstream is, and the client that fetches from it."""
