"""What is read on the local machine: settings, the embedded fleet's paths, and users' text files."""
