"""What each command does to a session: pure functions, with no I/O and no clock.

`session` is the state, `command` is how anything changes it, and `access` is who may. Every
other module holds a few commands, or one rule that several of them share.
"""
