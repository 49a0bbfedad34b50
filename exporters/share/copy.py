"""Builds a shared copy: new events from the allowed fields, and the files beside them.

No stored line is copied, so an event or a field that only a later release knows is left out.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from flowtape._exporters.share.attachments import Attachments
from flowtape._exporters.share.fields import RULES, STRUCTURAL_OPTIONS, Rule
from flowtape._exporters.share.private import scrubber_for
from flowtape._exporters.share.scrubber import USER, Scrubber
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal import stored
from flowtape._recorder.journal.keys import OPTIONS, content_id
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage import files
from flowtape._recorder.journal.stored import whole
from flowtape._recorder.settings import Settings
from flowtape._recorder.workspace.contents import RunContents
from flowtape._recorder.workspace.versions import version_of

REMOVED = "[removed]"
# What a numbered text is called, where that is not its field's name.
_NOUNS = {"title": "phase", "phases": "phase", "name": "workflow", "id": "tool call"}
_NOUNS |= dict.fromkeys(("head", "base"), "commit")
_NOUNS |= dict.fromkeys(
    ("path", "paths", "read", "listed", "searched", "edited", "instructions", "unlisted"), "file"
)


class Copy(Struct, frozen=True, kw_only=True):
    mark: ev.Redacted
    events: list[ev.Event]
    transcripts: int


def shared_copy(
    recording: Recording,
    attachments: Attachments,
    environment: Mapping[str, str],
    own: Settings,
    folder: Path,
    *,
    content: bool,
) -> Copy:
    """Write the transcripts and the edited files into `folder`, and return the rest."""
    run, earlier = recording.run, recording.run.redacted
    events = [each for each in recording.events if not isinstance(each, ev.Unknown | ev.Redacted)]
    values = chain(
        map(msgspec.to_builtins, map(whole, events)),
        *map(attachments.rows, attachments.transcripts),
        map(attachments.text, attachments.versions),
    )
    scrubber = scrubber_for(run, values, environment, own)
    copier = _Copier(scrubber, attachments, folder, run.created, content=content)
    # The copy's second line counts what the rest lack, so they must wait, but not in memory.
    copied = list(map(stored.Scratch().set_aside, copier.events(map(whole, events))))
    removed = +(copier.removed + scrubber.removed)
    removed += Counter(unknown_events=sum(map(len, run.unknown_events.values())))
    mark = ev.Redacted(
        head=earlier.head if earlier else recording.head,
        content=content and (earlier.content if earlier else True),
        removed=dict(removed + Counter(earlier.removed if earlier else {})),
    )
    # Early, so that a copy that was cut short still has it. An older release overlooks an unknown
    # event in the attempts that a fork inherited, so a fork has it last as well.
    copied = [copied[0], mark, *copied[1:], *([mark] if run.created.parent else [])]
    return Copy(mark=mark, events=copied, transcripts=copier.transcripts)


class _Copier:
    def __init__(
        self,
        scrubber: Scrubber,
        attachments: Attachments,
        folder: Path,
        created: ev.RunCreated,
        *,
        content: bool,
    ) -> None:
        self._scrubber, self._attachments, self._folder = scrubber, attachments, folder
        self._content, self._exact_times = content, bool(created.nonce)
        # Claude Code has it in the path of a run's script. A short one may be an ordinary word.
        session = created.imported and created.imported.session
        self._session = session if session and len(session) >= 32 else None
        self._numbers: defaultdict[str, dict[bytes, int]] = defaultdict(dict)
        # The copy's id for each of the original's.
        self._sources: dict[str, str] = {}
        self._schemas: dict[str, str] = {}
        self._versions: dict[str, str] = {}
        self.transcripts = 0
        self.removed: Counter[str] = Counter()

    def events(self, events: Iterable[ev.Event]) -> Iterator[ev.Event]:
        for event in events:
            if type(event) is ev.SourceStored:
                text = self._distinct("source", event.text)
                self._sources[event.id] = content_id(text.encode())
                yield ev.SourceStored(id=self._sources[event.id], text=text)
            elif type(event) is ev.SchemaStored:
                schema = self._schema(event)
                self._schemas[event.id] = content_id(msgspec.json.encode(schema))
                yield ev.SchemaStored(id=self._schemas[event.id], schema=schema)
            elif type(event) in RULES:
                yield self._struct(event)
            else:
                self.removed["unknown_events"] += 1

    def _struct(self, original: Any) -> Any:
        rules, kept = RULES[type(original)], {}
        for field in original.__struct_fields__:
            if field in rules:
                value = getattr(original, field)
                is_absent = value is None or value is UNSET
                kept[field] = value if is_absent else self._field(rules[field], field, value)
        return type(original)(**kept)

    def _field(self, rule: Rule, field: str, value: Any) -> Any:
        match rule:
            case "structure" | "name":
                return self._structure(value, is_word=rule == "structure")
            case "time":
                # The copy names the original's head, which is a hash of all its lines. Someone who
                # could write those out again could test guesses at what was removed. A nonce that
                # the copy lacks prevents that, or in a run that has none, the microseconds do.
                return value if self._exact_times else value - value % 1000
            case "content":
                return self._scrubber.value(value) if self._content else self._removed(field, value)
            case "distinct" if isinstance(value, tuple):
                return tuple(self._distinct(field, each) for each in value)
            case "distinct":
                return self._distinct(field, value)
            case "opaque":
                return value and self._opaque(value)
            case "person":
                self.removed["user_names"] += value != USER
                return USER
            case "source":
                return self._sources[value]
            case "options":
                return self._options(value)
            case "version" if isinstance(value, tuple):
                return tuple(each and self._field(rule, field, each) for each in value)
            case "version":
                return self._version(value)
            case "transcript":
                return self._transcript(value)

    def _structure(self, value: Any, is_word: bool) -> Any:
        if isinstance(value, Struct):
            return self._struct(value)
        if isinstance(value, tuple):
            return tuple(self._structure(each, is_word) for each in value)
        if isinstance(value, dict):
            return {self._scrubber.text(k): self._structure(v, is_word) for k, v in value.items()}
        # A user called max must not spoil `max_cost`.
        is_ours = is_word and isinstance(value, str) and value.replace("-", "_").isidentifier()
        return self._scrubber.text(value) if isinstance(value, str) and not is_ours else value

    def _removed(self, field: str, value: Any) -> Any:
        self.removed["texts"] += bool(value) and value != REMOVED
        is_any_json = field in ("args", "value", "output")
        return REMOVED if is_any_json or isinstance(value, str) else type(value)()

    def _distinct(self, field: str, text: str) -> str:
        noun = _NOUNS.get(field, field)
        if not text or (noun == "file" and text == ev.GIT):
            return text
        if self._content:
            if self._session:
                text = text.replace(self._session, self._opaque(self._session))
            return self._scrubber.text(text)
        return f"[{noun} {self._number(noun, text, 'texts')}]"

    def _opaque(self, value: str) -> str:
        return f"redacted:{self._number('hashes_and_ids', value)}"

    def _number(self, series: str, text: str, kind: str | None = None) -> int:
        numbers, digest = self._numbers[series], sha256(text.encode()).digest()
        self.removed[kind or series] += digest not in numbers
        return numbers.setdefault(digest, len(numbers) + 1)

    def _schema(self, event: ev.SchemaStored) -> Any:
        if self._content:
            return self._scrubber.value(event.schema)
        return {"title": self._distinct("schema", event.id)}

    def _options(self, options: dict[str, Any]) -> dict[str, Any]:
        kept = {}
        for name, value in options.items():
            if name == "schema":
                kept[name] = value and self._schemas[value]
            elif self._content or (name in STRUCTURAL_OPTIONS and isinstance(value, str)):
                scrubbed = name if name in OPTIONS else self._scrubber.text(name)
                kept[scrubbed] = self._scrubber.value(value)
            else:
                self.removed["texts"] += 1
        return kept

    def _version(self, version: str) -> str:
        if version not in self._versions:
            kind = version[0] if version[:2] in ("x:", "l:") else "f"
            if (text := self._attachments.text(version)) is None:
                self._versions[version] = f"{kind}:{self._number('file_contents', version):032}"
            else:
                RunContents(self._folder).put(content := self._scrubber.text(text).encode())
                self._versions[version] = version_of(kind, content)
        return self._versions[version]

    def _transcript(self, name: str) -> str | None:
        if name not in self._attachments.transcripts:
            self._number("transcripts", name)
            return None
        self.transcripts += 1
        copy, rows = f"{files.TRANSCRIPTS}/{self.transcripts}.jsonl", self._attachments.rows(name)
        lines = (msgspec.json.encode(self._scrubber.value(row)) + b"\n" for row in rows)
        files.make_folder(self._folder / files.TRANSCRIPTS)
        files.replace(self._folder / copy, lines)
        return copy
