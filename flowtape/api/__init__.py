"""The commands as functions. They print nothing, and what a command refuses with 2, they raise.

RUN is what the commands take (an id, a prefix, "last" or a path), or a Run. Each function imports
what it needs when it is called, so that a replay never loads the backends.
"""
