"""HTTP/JSON, metrics and the console."""
