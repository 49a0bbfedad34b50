"""What is derived from a run that has been read. Nothing here touches a file."""
