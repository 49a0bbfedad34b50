"""The Python script host. `meta` only reads a script; the rest runs it, in a child."""
