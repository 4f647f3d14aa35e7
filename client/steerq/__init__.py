"""The Python SDK for steerq."""
