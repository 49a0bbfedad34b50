"""The server of `flowtape ui`, and its list of runs. It only reads.

It stands on `operations`, and only the `ui` command imports it.
"""
