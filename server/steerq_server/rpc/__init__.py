"""The API's three services, and their gRPC transport. A servicer decides nothing."""
