"""Failures that are reported to whoever runs the server."""


class StartupError(Exception):
    """steerq cannot start. The message says why and what to do, so it needs no traceback."""
