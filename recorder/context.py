"""All that a use case may know of where it runs. It is passed in, so a server can have many."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from msgspec import Struct

from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.storage.store import Store
from flowtape._recorder.journal.storage.temporary_store import store_for
from flowtape._recorder.platform.sandbox import let_threads_wake_asyncio
from flowtape._recorder.project import CONFIG_FILE, home_folder


class Context(Struct, frozen=True, kw_only=True):
    store: Store
    cwd: Path
    environment: Mapping[str, str]
    # The user's own flowtape.toml, which need not exist.
    user_config: Path

    @classmethod
    def current(cls) -> Self:
        """Return this process's context, as it is now."""
        from platformdirs import user_config_dir, user_data_dir

        try:
            cwd = Path.cwd()
        except FileNotFoundError:
            raise InputError("The current folder no longer exists. Change to another.") from None
        # Every use case starts here, before it has given any work to a thread.
        let_threads_wake_asyncio()
        home = os.environ.get("FLOWTAPE_HOME") or user_data_dir("flowtape")
        return cls(
            store=store_for(os.path.expanduser(home), os.environ),
            cwd=cwd,
            environment=dict(os.environ),
            user_config=Path(user_config_dir("flowtape"), CONFIG_FILE),
        )

    def path(self, given: str | os.PathLike[str]) -> Path:
        """Return the absolute form of a path that a user gave."""
        path = Path(given)
        if path.parts[:1] == ("~",):
            path = home_folder(self.environment).joinpath(*path.parts[1:])
        parts = (self.cwd / os.path.expanduser(path)).parts
        # `..` after a link leads up from its target. Links after the last `..` stay as they are.
        end = max((number for number, part in enumerate(parts, 1) if part == ".."), default=1)
        return Path(os.path.realpath(Path(*parts[:end])), *parts[end:])
