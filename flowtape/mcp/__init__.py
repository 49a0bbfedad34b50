"""The server behind `flowtape mcp`. Its caller is a model, which gets no more than the user gave.

Only `server` imports the SDK, which is slow to load: `opening` does without it for as long as it
can, and a detached run imports `budget` from here.
"""
