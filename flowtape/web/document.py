"""Puts the list's page together. It holds no data, and its policy runs no script but its own."""

from importlib.resources import files

from flowtape._exporters.page.document import asset, policy_for

# Those of a run's page come first. Scripts share one scope, in this order.
SHARED_STYLES, STYLES = ("page.css",), ("list.css",)
SHARED_SCRIPTS = ("elements.js", "figures.js")
SCRIPTS = ("address.js", "filters.js", "sums.js", "runs.js", "matches.js", "compare.js", "main.js")


def list_page() -> bytes:
    style = "\n".join([*map(asset, SHARED_STYLES), *map(_own, STYLES)])
    script = "\n".join([*map(asset, SHARED_SCRIPTS), *map(_own, SCRIPTS)])
    policy = f"{policy_for(style, script)}; connect-src 'self'"
    return _own("list.html").format(policy=policy, style=style, script=script).encode()


def _own(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
