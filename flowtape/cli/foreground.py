"""Runs an attempt in the foreground: progress, signals, the summary and the exit code."""

import asyncio
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import click
from msgspec import UNSET
from msgspec.structs import replace

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.writer import CannotWrite
from flowtape._recorder.reuse.doubts import FilesChanged
from flowtape.cli import ending, script_args
from flowtape.cli.progress import display
from flowtape.cli.progress.keyboard import in_background, is_attended
from flowtape.cli.text.next_step import command
from flowtape.cli.text.terminal import say
from flowtape.operations.running.expect import parse, unmet
from flowtape.operations.running.signals import until_signalled
from flowtape.operations.running.start import RunOptions


class Foreground:
    """One attempt, made from a shell."""

    def __init__(
        self,
        context: Context,
        /,
        *,
        args: str | None,
        tags: tuple[str, ...],
        otlp: str | None,
        otlp_file: str | None,
        expect: tuple[str, ...],
        quiet: bool,
        detach: bool,
        statuses: tuple[str, ...],
        as_json: bool,
        **settings: Any,
    ) -> None:
        self._quiet, self._statuses, self._as_json = quiet, statuses, as_json
        self._context, self._detach = context, detach
        self._expectations = parse(expect)
        # A run keeps neither, so a resume that is suggested must repeat them.
        self._again = ["--trust-project"] if settings.get("trust_project") else []
        self._again += (word for each in expect for word in ("--expect", each))
        self._recording: Recording | None = None
        self._signal = signal.SIGINT
        self.options = RunOptions(
            settings=settings,
            args=UNSET if args is None else script_args.from_option(args),
            tags=tags,
            has_expectations=bool(expect),
            otlp=otlp,
            otlp_file=otlp_file,
            warn=say,
            watchers=[self._watch],
            waits_for_people=not detach and is_attended(),
        )

    def run_to_end(self, attempt: Callable[[RunOptions], Awaitable[Recording]]) -> NoReturn:
        """Stay until the attempt ends, report on it, and exit with its code."""
        if self._detach:
            self._start_detached(attempt)
        missed: list[str] = []
        try:
            with suppress(asyncio.CancelledError):
                self._run_asking(attempt)
            if self._recording:
                missed = unmet(self._recording, self._expectations)
                ending.report(
                    self._context,
                    self._recording,
                    quiet=self._quiet,
                    as_json=self._as_json,
                    again=self._again,
                    unmet=missed,
                )
        except (CannotWrite, OSError) as error:
            if not self._recording:
                raise
            say(f"Error: {error}\nThe run has stopped; what it journalled is safe.")
            say(f"next: {command('resume', self._recording.run.id, *self._again)}")
            sys.exit(ending.EXIT_CODES["paused"])
        sys.exit(ending.UNEXPECTED if missed else ending.exit_code(self._recording, self._signal))

    def _start_detached(self, attempt: Callable[[RunOptions], Awaitable[Recording]]) -> NoReturn:
        from flowtape.operations.running.detach import detached

        try:
            recording = self._run_asking(partial(detached, attempt))
        except asyncio.CancelledError:
            say("The run may have started all the same: see `flowtape ls`.")
            sys.exit(ending.exit_code(None, self._signal))
        ending.report_start(recording, quiet=self._quiet, as_json=self._as_json)
        sys.exit(0)

    def _run_asking(self, attempt: Callable[[RunOptions], Awaitable[Recording]]) -> Recording:
        try:
            return self._run(attempt(self.options))
        except FilesChanged as question:
            on_terminal = all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))
            if not on_terminal or in_background():
                raise
            settings = {**self.options.settings, "changed": _answer_to(question)}
            return self._run(attempt(replace(self.options, settings=settings)))

    def _run(self, attempt: Awaitable[Recording]) -> Recording:
        return asyncio.run(until_signalled(attempt, self._note_signal))

    def _note_signal(self, number: signal.Signals) -> None:
        self._signal = number

    @asynccontextmanager
    async def _watch(self, recording: Recording) -> AsyncIterator[None]:
        # Kept here, because an interrupted attempt returns nothing.
        self._recording = recording
        asks = self.options.waits_for_people
        async with display.follow(recording, quiet=self._quiet, statuses=self._statuses, asks=asks):
            yield


def _answer_to(question: FilesChanged) -> str:
    say(str(question))
    with suppress(click.Abort):
        choices = click.Choice(["keep", "redo", "stop"])
        if (answer := click.prompt("Your answer", "stop", type=choices, err=True)) != "stop":
            return str(answer)
    raise InputError("Nothing ran, and nothing was written.")
