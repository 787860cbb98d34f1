"""What the adapters for Inspect AI and Harbor share. Like them, it uses only the SDK's public calls."""
