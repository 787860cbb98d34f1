"""From a Compose file on this machine to what a build needs. Compose itself runs only in a VM."""
