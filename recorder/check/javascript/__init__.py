"""The `rules` for JavaScript, and the `scopes` that tell them what a name stands for."""
