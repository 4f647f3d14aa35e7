"""What the SDK returns: flat, typed, read-only values."""
