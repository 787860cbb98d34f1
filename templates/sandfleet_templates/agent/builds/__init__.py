"""What only the VM of a build's step is asked to do."""
