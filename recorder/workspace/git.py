"""The one way in which flowtape runs git. The repository may come from a stranger."""

import os
import subprocess
from pathlib import Path

from flowtape._recorder.errors import FlowtapeError
from flowtape._recorder.platform import system

# A git hook sets these, and they would point every command at the main checkout.
REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")

_OPTIONS = (
    "--no-pager",
    # Otherwise `status` rewrites the user's index, and its lock makes their own commands fail.
    "--no-optional-locks",
    # Both name programs, which could wait for input or change the checkout.
    *("-c", f"core.hooksPath={os.devnull}"),
    # Empty, because git before 2.36 takes "false" for the name of a program.
    *("-c", "core.fsmonitor="),
)
_NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0", "GCM_INTERACTIVE": "never"}


class GitError(FlowtapeError):
    """Git is missing, or a command of it failed."""


def git(folder: str | Path, *arguments: str, input: bytes = b"") -> bytes:
    """Run git in `folder` and return what it printed."""
    inherited = {k: v for k, v in os.environ.items() if k not in REPOSITORY_VARIABLES}
    try:
        with system.starting_process():
            done = subprocess.run(
                ["git", "-C", folder, *_OPTIONS, *arguments],
                input=input,
                capture_output=True,
                env=inherited | _NO_PROMPTS,
                # Out of reach of the terminal's Ctrl-C, and with no terminal to ask a password on.
                start_new_session=True,
            )
    except OSError as error:
        raise GitError(f"cannot run git: {error.strerror}") from None
    if done.returncode:
        command = next((word for word in arguments if word[:1].isalpha() and "=" not in word), "")
        raise GitError(f"git {command}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
