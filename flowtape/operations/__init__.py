"""One use case a file, in folders by subject. Each takes a Context and returns data.

Nothing here prints, prompts, exits, or reads the environment or the current folder for itself. The
command line and the Python API both call these.
"""
