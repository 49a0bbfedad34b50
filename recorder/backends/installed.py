"""Finds the backends of other packages. A package's code is imported only when it is chosen."""

import inspect
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import EntryPoint, distributions
from typing import Any

from msgspec import Struct

from flowtape._recorder.backends import function, user_code
from flowtape._recorder.backends.contract import Backend, BackendError, Reporter, Task
from flowtape._recorder.backends.plugin import BackendOptions, BackendPlugin
from flowtape._recorder.errors import InputError
from flowtape._recorder.platform.clock import now
from flowtape._recorder.redaction import redactor, secrets_in_environment
from flowtape._recorder.settings import EXEC, HUMAN, Settings

GROUP = "flowtape.backends"
# The engine and the journal give these names a meaning, as they do the built-in backends'.
_RESERVED = (EXEC, HUMAN, function.NAME)
_NAME = re.compile(r"[a-z][a-z0-9_-]{0,39}")
_MOST_CONCURRENCY = 1024


class Offer(Struct, frozen=True):
    # With its version.
    package: str
    entry: EntryPoint


def offers() -> dict[str, list[Offer]]:
    """Return what installed packages offer under each name."""
    # `python -m` puts the current folder first, and a project's files are not installed packages.
    is_project_first = sys.path and os.path.abspath(sys.path[0]) == os.getcwd()
    found: dict[str, list[Offer]] = {}
    seen = set()
    for each in distributions(path=sys.path[1:] if is_project_first else sys.path):
        # One package's damaged metadata must not hide the others.
        with suppress(Exception):
            entries = each.entry_points.select(group=GROUP)
            if not entries or (package := re.sub(r"[-_.]+", "-", each.name).lower()) in seen:
                continue
            seen.add(package)
            for entry in entries:
                if _NAME.fullmatch(entry.name) and entry.name not in _RESERVED:
                    offer = Offer(f"{package} {each.version}", entry)
                    found.setdefault(entry.name, []).append(offer)
    return found


def has_tools(name: str) -> bool:
    found = offers().get(name)
    return found is not None and not _load(name, found, os.environ).sealed


def connect(
    name: str, found: list[Offer], settings: Settings, environment: Mapping[str, str]
) -> Backend:
    kind = _load(name, found, environment)
    options = BackendOptions(
        environment=dict(environment),
        permission_mode=settings.permission_mode,
        allow_tools=settings.allow_tools,
        max_output_tokens=settings.max_output_tokens,
    )
    try:
        plugin = kind(options)
    except (InputError, BackendError) as error:
        redact = redactor(secrets_in_environment(environment))
        raise InputError(redact(f"The {name} backend cannot start: {error}")) from None
    except (Exception, SystemExit) as error:
        raise _broken(name, found, str(user_code.failure(error, environment))) from None

    async def ask(task: Task, reporter: Reporter) -> Any:
        progress = _Progress(name, task, reporter, settings)
        with user_code.OnlyBackendErrors(environment):
            answer = await plugin.ask(task, progress)
            if isinstance(answer, user_code.Reply):
                progress.record(answer)
                answer = answer.answer
        if settings.caps_usage and not progress.has_reported:
            raise BackendError(
                "setup",
                f"The {name} backend reported no tokens, so --max-tokens, --max-cost and --budget"
                f" cannot be kept. Use --max-agents, and tell the makers of {found[0].package}.",
            )
        return user_code.answer_as_json(answer, f"The {name} backend")

    async def close() -> None:
        # Every answer is in by now, and a failure here must not cost the run its result.
        with suppress(Exception, SystemExit):
            await plugin.close()

    return Backend(
        name=name,
        ask=ask,
        tools="none" if kind.sealed else "unknown",
        concurrency=kind.concurrency,
        agent_types=kind.agent_types,
        worktrees=kind.worktrees or kind.sealed,
        metered=kind.metered,
        package=found[0].package,
        close=close,
    )


class _Progress:
    def __init__(self, name: str, task: Task, reporter: Reporter, settings: Settings) -> None:
        self._name, self._task, self._reporter, self._settings = name, task, reporter, settings
        self._started, self.has_reported = now(), False

    def request(self, *, input_tokens: int, output_tokens: int, **rest: Any) -> None:
        self.record(user_code.Reply(None, input_tokens, output_tokens, **rest))

    def record(self, reply: user_code.Reply) -> None:
        who = f"The {self._name} backend"
        request = user_code.request_of(
            reply, self._task, self._started, self._settings, self._name, who
        )
        self._reporter.record(request)
        self._started, self.has_reported = now(), True

    def check_caps(self) -> None:
        if self._reporter.must_stop():
            raise BackendError("stopped", "A cap was reached.")

    def alive(self) -> None:
        self._reporter.alive()


def _load(name: str, found: list[Offer], environment: Mapping[str, str]) -> type[BackendPlugin]:
    if len(found) > 1:
        packages = " and ".join(sorted(each.package for each in found))
        raise InputError(f"The packages {packages} each have a backend {name!r}. Uninstall one.")
    target = found[0].entry.value
    try:
        kind = found[0].entry.load()
    except (Exception, SystemExit) as error:
        problem = f"{target} cannot be imported ({user_code.failure(error, environment)})"
        raise _broken(name, found, problem) from None
    if not (isinstance(kind, type) and issubclass(kind, BackendPlugin)):
        raise _broken(name, found, f"{target} is not a subclass of flowtape.BackendPlugin")
    if inspect.isabstract(kind) or not inspect.iscoroutinefunction(kind.ask):
        raise _broken(name, found, f"{target} needs `async def ask(self, task, progress)`")
    for promise in ("sealed", "metered", "agent_types", "worktrees"):
        if not isinstance(getattr(kind, promise), bool):
            raise _broken(name, found, f"{target}.{promise} must be True or False")
    if type(kind.concurrency) is not int or not 1 <= kind.concurrency <= _MOST_CONCURRENCY:
        raise _broken(name, found, f"{target}.concurrency must be from 1 to {_MOST_CONCURRENCY}")
    return kind


def _broken(name: str, found: list[Offer], problem: str) -> InputError:
    return InputError(
        f"The {name} backend, from the package {found[0].package}, is broken: {problem}."
        " Upgrade or reinstall that package, or choose another backend."
    )
