"""Starting, planning and steering attempts."""
