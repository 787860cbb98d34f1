"""What the SDK shares with Sandfleet's other packages: above all, the documents that cross HTTP."""
