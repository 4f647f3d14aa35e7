"""Runs commands against the store, and keeps streams, workers and other replicas up to date."""
