"""The files that a run's agents changed: showing them, and writing them into a folder."""
