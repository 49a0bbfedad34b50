"""Runs on their way into the store, or out of it."""
