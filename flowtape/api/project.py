"""A project's workflows and trust, and the clients that flowtape is put into."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, Unpack

from msgspec import UNSET

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.platform.blocking import blocking
from flowtape.api.arguments import Options, run_options
from flowtape.operations.lookup import Reference

if TYPE_CHECKING:
    from flowtape.operations.scripts.check import Checked
    from flowtape.operations.scripts.save import SavedScript
    from flowtape.operations.scripts.workflows import Workflows
    from flowtape.operations.scripts.write import Written
    from flowtape.operations.settings.trust import Trust
    from flowtape.operations.setup import Setup


async def write_async(
    task: str,
    args: Any = UNSET,
    *,
    size: Literal["small", "medium", "large", "any"] = "medium",
    output: Reference | None = None,
    **options: Unpack[Options],
) -> Written:
    """Have a model write a workflow, and repair it until it passes `check` and a dry run.

    The script is not run: pass the result's `path` to `run`. If none passed, `ok` is false.
    """
    from flowtape.operations.scripts.write import write

    if options.pop("expect", None) or options.pop("detach", None):
        raise InputError("`expect` and `detach` are for the written workflow. Give them to `run`.")
    chosen = run_options(lambda _: None, args=args, **options)
    return await write(Context.current(), task, chosen, size=size, output=output)


write = blocking(write_async)


def save(
    run: Reference,
    *,
    name: str | None = None,
    user: bool = False,
    attempt: int | None = None,
    trust: bool = False,
) -> SavedScript:
    """Keep a run's script as a named workflow, in .claude/workflows. It never overwrites."""
    from flowtape.operations.scripts.save import save

    return save(Context.current(), run, name=name, user=user, attempt=attempt, trust=trust)


def check(*scripts: Reference) -> Checked:
    """Find mistakes in scripts, or in saved workflows, without running them."""
    from flowtape.operations.scripts.check import check_scripts

    if not scripts:
        raise InputError("Name at least one script to check.")
    return check_scripts(Context.current(), scripts)


def list_workflows() -> Workflows:
    """List the workflows that `run` can run by name."""
    from flowtape.operations.scripts.workflows import list_workflows

    return list_workflows(Context.current())


def trust(folder: Reference | None = None, *, remove: bool = False) -> Trust:
    """Trust the project that a folder is in, by default the current one, or take that back."""
    from flowtape.operations.settings.trust import set_trust

    return set_trust(Context.current(), folder, remove=remove)


def setup(client: str, *, remove: bool = False) -> Setup:
    """Put flowtape inside the client "claude" or "codex", or take that back."""
    from flowtape.operations.setup import set_up

    return set_up(Context.current(), client, remove=remove)
