"""Tries on other machines, through Temporal. Nothing here is imported without `--temporal`.

Each try is one standalone activity. The coordinator has the script and the journal; a worker has
the keys, the clients and the bound on permissions. Each reads what the other sends as a stranger's.
Only `server` knows Temporal's SDK, and nothing here knows the engine or writes a journal.
"""

from importlib.util import find_spec

from flowtape._recorder.errors import InputError

if not find_spec("temporalio"):
    raise InputError("--temporal needs Temporal's SDK: pip install 'flowtape[temporal]'")
