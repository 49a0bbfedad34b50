"""Keeps answers under 10,000 bytes of JSON. Codex cuts the middle out of a much longer one."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

from flowtape._recorder.errors import InputError

Answer = dict[str, Any]

# The rest is for the fields around a page, each of which is clipped.
PAGE_BYTES = 6000
# Clients' JSON parsers refuse far less nesting than a result may have.
NESTING = 30


def as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def clipped(text: str, most: int = 100) -> str:
    """Return as much of a text as takes `most` bytes of JSON."""
    return text if (head := _head(text, most)) == text else f"{head}..."


def value_page(name: str, value: Any, page: int) -> Answer:
    """Return a value as it is if it fits, or else one page of its text or its JSON."""
    if page == 1 and _size(value) <= PAGE_BYTES and _depth(value) <= NESTING:
        return {name: value}
    field = f"{name}_text" if isinstance(value, str) else f"{name}_json"
    return _page(field, _text_pages(value if isinstance(value, str) else as_json(value)), page)


def rows_page(name: str, rows: Iterable[Any], page: int) -> Answer:
    return _page(name, _row_pages(rows), page)


def _page(name: str, pages: Iterator[Any], page: int) -> Answer:
    found = list(islice(pages, page - 1, page + 1))
    if not found:
        raise InputError(f"There is no page {page}. The last is the one without `next_page`.")
    return {name: found[0], "next_page": page + 1} if found[1:] else {name: found[0]}


def _text_pages(text: str) -> Iterator[str]:
    start = 0
    while head := _head(text[start : start + PAGE_BYTES], PAGE_BYTES):
        yield head
        start += len(head)


def _row_pages(rows: Iterable[Any]) -> Iterator[list[Any]]:
    page: list[Any] = []
    used = 0
    for row in rows:
        if page and used + _size(row) > PAGE_BYTES:
            yield page
            page, used = [], 0
        page.append(row)
        used += _size(row) + 1
    yield page


def _head(text: str, most: int) -> str:
    text = text[:most]
    while (size := _size(text) - len('""')) > most:
        text = text[: len(text) * most // size]
    return text


def _depth(value: Any) -> int:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, parts), default=0)


def _size(value: Any) -> int:
    return len(msgspec.json.encode(value))
