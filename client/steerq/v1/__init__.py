"""Messages and stubs generated from protos/steerq/v1 by `make generate`."""
