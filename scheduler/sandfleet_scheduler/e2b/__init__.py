"""E2B's protocol, translated into calls of the SDK that never leave this process."""
