"""The worker: attempts, the warm pool and the VMs. Private: programs import `sandfleet`."""
