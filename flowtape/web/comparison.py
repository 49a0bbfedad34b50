"""The data of two runs side by side: what `flowtape diff` finds, and both sides of a call."""

from typing import Any

from msgspec.structs import replace
from starlette.datastructures import QueryParams

from flowtape._exporters.text import as_text
from flowtape._recorder.context import Context
from flowtape._replay.compare.diff import Side, diff
from flowtape.operations import lookup
from flowtape.operations.reports.later_prices import open_priced
from flowtape.operations.reports.usage import sum_up
from flowtape.web.listing import Data, sums
from flowtape.web.store_cache import StoreCache

SIDES = ("old", "new")


def runs(context: Context, _: StoreCache, query: QueryParams) -> Data:
    # Only an id is taken, since RUN can also be any path.
    folders = [context.store.folder(query.get(side, "")) for side in SIDES]
    found = diff(*(open_priced(context, folder) for folder in folders))
    reports = [sum_up(context, [folder], "phase").report for folder in folders]
    return {
        "diff": replace(found, old=_readable(found.old), new=_readable(found.new)),
        "totals": [each.total.spent for each in reports],
        "phases": [[sums(row) for row in each.rows] for each in reports],
    }


def calls(_: Context, store: StoreCache, query: QueryParams) -> list[Data | None]:
    def side(name: str) -> Data | None:
        if not (number := query.get(f"{name}_call")):
            return None
        with store.recording(query.get(name, "")) as recording:
            call = lookup.find_call(recording.run.attempt(None), number)
            result = call.error.message if call.error else call.value if call.answer else ""
            return {"prompt": call.prompt, "result": _text(result)}

    return [side(name) for name in SIDES]


def _readable(side: Side) -> Side:
    return replace(side, args=_text(side.args), result=_text(side.result))


def _text(value: Any) -> Data:
    """A browser would round the large integers in a value, so it gets text."""
    if isinstance(value, str):
        return {"text": value}
    return {"text": as_text(value), "json": True}
