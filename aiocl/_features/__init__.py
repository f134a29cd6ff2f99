"""What stands on the core. Nothing below `_api` imports any of it."""
