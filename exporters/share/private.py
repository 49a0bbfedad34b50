"""Finds out what a copy must not hold: from this machine, and from the run itself.

The run may have been made in another shell, or by someone else. So its own paths say whose it is,
and a value that it labels as a secret anywhere is hidden everywhere.
"""

import os
import pwd
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from flowtape._exporters.share.labelled import secrets_in_value
from flowtape._exporters.share.scrubber import ANY_HOME, Scrubber
from flowtape._recorder.journal.model import Run
from flowtape._recorder.redaction import known_secrets
from flowtape._recorder.settings import Settings
from flowtape._recorder.workspace.git import GitError, git


def scrubber_for(
    run: Run, values: Iterable[Any], environment: Mapping[str, str], own: Settings
) -> Scrubber:
    """`values` are all that may go into the copy, as JSON values."""
    secrets = set(known_secrets(environment, own, *(a.started.settings for a in run.attempts)))
    for value in values:
        secrets.update(secrets_in_value(value))
    homes = {environment.get("HOME", ""), *_homes_in(run)}
    users = {environment.get(name, "") for name in ("USER", "LOGNAME", "USERNAME", "SUDO_USER")}
    with suppress(KeyError):
        account = pwd.getpwuid(os.getuid())
        homes.add(account.pw_dir)
        users |= {account.pw_name, account.pw_gecos.partition(",")[0]}
    users.update(found[1] for home in homes if (found := re.search(ANY_HOME, home)))
    users.update(os.path.basename(home.rstrip("/")) for home in homes)
    for attempt in run.attempts:
        for who in (attempt.started.user or "", *(order.by for order in attempt.orders)):
            users.add(who.partition("@")[0])
    for folder in {"/", *(attempt.started.cwd for attempt in run.attempts)}:
        # The folder may be gone or misspelt, and an unset name is an error to git.
        with suppress(GitError, ValueError):
            users.update(
                git(folder, "config", "--get-all", "user.name")
                .decode(errors="replace")
                .splitlines()
            )
    return Scrubber(secrets, homes, users)


def _homes_in(run: Run) -> Iterator[str]:
    paths = [run.created.imported.path] if run.created.imported else []
    for attempt in run.attempts:
        scripts = (attempt.started.script, *attempt.children.values())
        paths += (attempt.started.cwd, *(script.path for script in scripts))
    for path in paths:
        if found := re.match(ANY_HOME, path):
            yield found[0]
        # Claude Code's folder for a project is named after the project's path.
        if found := re.search(r"/projects/-(home|Users)-([A-Za-z0-9]+)", path):
            yield f"/{found[1]}/{found[2]}"
        if found := re.match(r"(/.+)/\.claude/projects/", path):
            yield found[1]
