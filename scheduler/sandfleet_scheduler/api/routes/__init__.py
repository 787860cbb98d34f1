"""One module for each resource. A route parses, calls and answers."""
