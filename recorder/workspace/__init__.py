"""The user's files, git repository and agent definitions. It knows no script and no backend."""
