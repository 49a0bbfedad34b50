"""Puts the page together: a template, its style and scripts, and unless it is served, its data.

Text from a run reaches the page in two ways only: escaped in its title, or as JSON that the
scripts turn into text nodes. Should both fail, the page's policy runs no other script and loads
nothing. The page is made to be passed on, so both ways lead through the redactor.
"""

from base64 import b64encode
from collections.abc import Iterable, Iterator
from hashlib import sha256
from html import escape
from importlib.resources import files
from string import Template

import msgspec

from flowtape._exporters.page.detail import calls_data
from flowtape._exporters.page.overview import attempt_data, run_data
from flowtape._exporters.page.source import Reports, Source
from flowtape._recorder import VERSION
from flowtape._recorder.journal.model import Attempt
from flowtape._recorder.journal.views.call_report import attempt_status

# A browser cannot parse much more. In a larger run, each prompt and result gets its share.
MOST_CONTENT = 128 << 20
PIECE_BYTES = 1 << 20
STYLES = ("page.css", "timeline.css", "detail.css")
# They share one scope, in this order.
SCRIPTS = (
    "elements.js",
    "figures.js",
    "source.js",
    "address.js",
    "overview.js",
    "detail.js",
    "work.js",
    "minimap.js",
    "timeline.js",
    "main.js",
)


def render(source: Source, shown: Attempt | None, reports: Reports) -> Iterator[bytes]:
    """Yield the page of all attempts, which opens at one. A run that never began has none."""
    run = source.recording.run
    title = f"{run.name or run.id} · {attempt_status(source.recording, shown)} · flowtape"
    before, after = _markup(source.redact(title), home=None).split(b"<!-- data -->")
    yield before
    # Each part is parsed only when it is first needed.
    for name, pieces in _parts(source, shown, reports):
        yield b'<script type="application/json" id="%b">' % name.encode()
        yield from pieces
        yield b"</script>\n"
    yield after


def render_served(home: str) -> bytes:
    return _markup("flowtape", home)


def _parts(
    source: Source, shown: Attempt | None, reports: Reports
) -> Iterator[tuple[str, Iterable[bytes]]]:
    attempts = source.recording.run.attempts
    opening = {"opens_at": shown.number if shown else None, "transcripts": source.transcripts}
    yield "run", [source.encode(run_data(source, reports) | opening)]
    most = None
    if source.recording.size > MOST_CONTENT:
        calls = sum(not call.origin for attempt in attempts for call in attempt.calls)
        most = max(MOST_CONTENT // (2 * calls or 1), 1000)
    for attempt in attempts:
        yield f"attempt-{attempt.number}", [source.encode(attempt_data(source, attempt, reports))]
        yield f"details-{attempt.number}", _array(source, calls_data(source, attempt.calls, most))


def _array(source: Source, items: Iterable[object]) -> Iterator[bytes]:
    """Yield an array's JSON in pieces. The redactor is slow to start, so each has many items."""
    piece: list[msgspec.Raw] = []
    size = 0
    yield b"["
    for item in items:
        if size > PIECE_BYTES:
            yield source.encode(piece)[1:-1] + b","
            piece, size = [], 0
        piece.append(msgspec.Raw(msgspec.json.encode(item)))
        size += len(piece[-1])
    yield source.encode(piece)[1:]


def _markup(title: str, home: str | None) -> bytes:
    style, script = ("\n".join(map(asset, names)) for names in (STYLES, SCRIPTS))
    policy = policy_for(style, script)
    markup = Template(asset("page.html")).substitute(
        policy=policy if home is None else f"{policy}; connect-src 'self'",
        title=escape(title),
        home="" if home is None else f'<a id="home" href="{escape(home)}">← All runs</a>',
        version=VERSION,
        style=style,
        script=script,
    )
    return markup.encode()


def policy_for(style: str, script: str) -> str:
    """Return a Content-Security-Policy that allows these two, and loads nothing."""
    return (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)};"
        " img-src data:; base-uri 'none'; form-action 'none'"
    )


def asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
