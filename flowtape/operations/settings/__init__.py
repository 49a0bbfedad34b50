"""Which setting wins, and what a project that is not trusted may set."""
