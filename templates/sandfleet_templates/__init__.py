"""What a guest is made of: the kit, its agent and the stock images. Private: programs import `sandfleet`."""
