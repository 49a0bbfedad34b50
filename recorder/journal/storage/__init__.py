"""Runs on disk: the store, a run's folder, and reading and writing its journal."""
