"""The steerq server."""
