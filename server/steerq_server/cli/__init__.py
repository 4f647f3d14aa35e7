"""The `steerq` command."""
