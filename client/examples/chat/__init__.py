"""A chat backend: Enter steers, and a chat can be stopped, reloaded and asked for approval."""
