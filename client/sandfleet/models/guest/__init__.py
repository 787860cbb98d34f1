"""The calls that reach into a running sandbox: its processes, files and cells of code."""
