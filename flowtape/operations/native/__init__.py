"""What the plugin asks of flowtape about the runs that Claude Code makes itself."""
