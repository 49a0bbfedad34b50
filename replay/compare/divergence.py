"""When two commands are the same, and how to tell a person that they are not."""

from typing import Any

import msgspec
from msgspec import Struct

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.keys import KEYED_OPTIONS, named_as_now
from flowtape._recorder.journal.model import Attempt, Run
from flowtape._recorder.journal.stored import whole
from flowtape._recorder.script.source import Script, source_line
from flowtape._replay.compare.changes import as_json, differences, shared_start

QUOTE_LENGTH = 160
# What the recorder adds to a command, or what an edit elsewhere in the file would change.
_INCIDENTAL = ("at", "after", "key", "client_key", "client_salt", "definition", "line")


class Divergence(Struct, frozen=True, kw_only=True):
    """`recorded` and `actual` are commands as the journal has them; None is nothing at all."""

    # The kind of event, such as call, log or return.
    kind: str
    message: str
    call: int | None
    recorded: dict[str, Any] | None
    actual: dict[str, Any] | None
    file: str | None = None
    line: int | None = None
    source: str | None = None


def awaits_delivery(command: ev.Command) -> bool:
    """Whether the script waits for a delivery in answer to this command."""
    return isinstance(command, ev.CallMade | ev.TimerSet | ev.ChildAsked)


def answer_key(command: ev.Command) -> object:
    """Return what must be equal for a recorded answer to fit."""
    if isinstance(command, ev.CallMade):
        options = named_as_now(command.options)
        return command.prompt, {name: options[name] for name in KEYED_OPTIONS.intersection(options)}
    return (command.name, command.path) if isinstance(command, ev.ChildAsked) else "timer"


def replay_key(command: ev.Command) -> object:
    """Return what must be equal for a replay to be identical."""
    match command:
        case ev.CallMade():
            return (
                command.prompt,
                named_as_now(command.options),
                command.label,
                command.phase,
                command.child,
            )
        case ev.Returned():
            # As text, because Python takes True for 1.
            return msgspec.json.encode(ev.present(command.value))
        case ev.Threw():
            return command.error.kind, command.error.message
        case _:
            return _fields(command)


def _fields(command: ev.Command) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(whole(command))
    return {name: value for name, value in fields.items() if name not in _INCIDENTAL}


class DivergenceReporter:
    """Describes how a script's command differs from the recorded one, and where it was issued."""

    def __init__(self, run: Run, attempt: Attempt, script: Script, schemas: dict[str, Any]) -> None:
        self._run, self._attempt, self._script, self._schemas = run, attempt, script, schemas
        # The child workflows that were taken from the disk, by number.
        self.children: dict[int, Script] = {}

    def describe(self, recorded: ev.Command | None, actual: ev.Command | None) -> Divergence:
        was, came = self._shown(recorded), self._shown(actual)
        call = next((each for each in (recorded, actual) if isinstance(each, ev.CallMade)), None)
        kind = (was or came or {})["event"]
        subject = f"Call {call.call}" if call else _SUBJECTS.get(kind, f"A {kind} command")
        if call and call.label:
            subject += f" ({call.label})"
        file, line, text = self._place(recorded, actual)
        return Divergence(
            kind="call" if call else kind,
            message=f"{subject} {_contrast(was, came)}",
            call=call.call if call else None,
            recorded=was,
            actual=came,
            file=file,
            line=line,
            source=source_line(text, line).strip()[:QUOTE_LENGTH] if line else None,
        )

    def _shown(self, command: ev.Command | None) -> dict[str, Any] | None:
        fields = _fields(command) if command else None
        if fields and (schema := fields.get("options", {}).get("schema")):
            fields["options"]["schema"] = self._schemas[schema]
        return fields

    def _place(
        self, recorded: ev.Command | None, actual: ev.Command | None
    ) -> tuple[str, int | None, str]:
        """Where the script is now, if that is known; else where it was when it was recorded."""
        script = self._script
        if isinstance(actual, ev.CallMade) and (
            now := self.children.get(actual.child) if actual.child else script
        ):
            return now.ref.path, actual.line, now.text
        if (
            isinstance(actual, ev.Threw)
            and (at := actual.error.position)
            and at.file == script.ref.path
        ):
            return at.file, at.line, script.text
        for command in (actual, recorded):
            if isinstance(command, ev.CallMade):
                ref = self._run.script_of(self._attempt, command.child)
                return ref.path, command.line, self._run.sources[ref.source]
        return script.ref.path, None, ""


_SUBJECTS = {"return": "The result", "throw": "The ending", "log": "A log line", "phase": "A phase"}


def _contrast(was: dict[str, Any] | None, came: dict[str, Any] | None) -> str:
    if was is None:
        return f"is not in the recording.\n  recorded: nothing more\n  now:      {_gist(came)}"
    if came is None or came["event"] != was["event"]:
        return f"did not come.\n  recorded: {_gist(was)}\n  now:      {_gist(came)}"
    if as_json(was) == as_json(came):
        return "came at another point of the run: it waits for other results than it did."
    path, *sides = next(differences(was, came), ("the order of its keys", was, came))
    old, new = map(as_json, sides)
    skip = max(0, shared_start(old, new) - QUOTE_LENGTH // 3)
    return f"differs in {path}.\n  recorded: {_quote(old, skip)}\n  now:      {_quote(new, skip)}"


def _gist(fields: dict[str, Any] | None) -> str:
    if fields is None:
        return "nothing"
    if fields["event"] == "call":
        return f"agent({_quote(as_json(fields['prompt']))})"
    if fields["event"] == "throw":
        return f"the script threw {_quote(fields['error']['message'])}"
    details = (as_json(value) for name, value in fields.items() if name != "event")
    return _quote(" ".join([fields["event"], *details]))


def _quote(text: str, skip: int = 0) -> str:
    end = skip + QUOTE_LENGTH
    return ("..." if skip else "") + text[skip:end] + ("..." if len(text) > end else "")
