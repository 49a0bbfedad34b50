"""The journal: its format, its `storage`, and pure `views` of it.

It imports only the lowest layer of `recorder`, so a run can be read without loading the engine.
"""
