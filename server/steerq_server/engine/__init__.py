"""Group commit, watchers, turn dispatch, leases and expiry."""
