"""What recorded runs say. Nothing here changes a run."""
