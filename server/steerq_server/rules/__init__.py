"""What a command does to a session: pure functions, no I/O and no clock."""
