"""Whom an attempt's cost is booked to: a user, a project and tags."""

import os
import pwd
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from flowtape._recorder.errors import InputError
from flowtape._recorder.project import project_of
from flowtape._recorder.values import well_formed

# As the library takes them: a mapping, or what --tag takes.
Tags = Mapping[str, str] | Iterable[str] | str

# Each becomes an attribute of every span and a label of every series, and backends limit those.
MOST_TAGS, LONGEST_VALUE = 16, 256
_KEY = re.compile(r"\w[\w.-]{0,63}")


def user_of(environment: Mapping[str, str]) -> str | None:
    for variable in ("FLOWTAPE_USER", "LOGNAME", "USER"):
        if name := environment.get(variable, "").strip():
            return well_formed(name)
    return login_name()


def login_name() -> str | None:
    # A container may run as a user id that has no name.
    with suppress(KeyError):
        return well_formed(pwd.getpwuid(os.getuid()).pw_name)
    return None


def project_path(folder: str | Path, environment: Mapping[str, str]) -> str:
    """Return the root of a folder's project. A folder that is not on this disk is its own."""
    is_here = os.path.isabs(folder) and os.path.isdir(folder)
    return well_formed(str(project_of(Path(folder), environment) if is_here else folder))


def parse_tags(given: Tags | None) -> dict[str, str]:
    """Return checked tags. Of two values for a key, the later one counts."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [_pair(each) for each in ([given] if isinstance(given, str) else given or ())]
    for key, value in pairs:
        check_key(key)
        if not isinstance(value, str) or len(value) > LONGEST_VALUE or well_formed(value) != value:
            raise InputError(
                f"The value of the tag {key} must be text of at most {LONGEST_VALUE} characters."
            )
    return dict(pairs)


def with_tags(kept: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """Return a run's tags with these set. An empty value takes a tag off."""
    tags = {key: value for key, value in {**kept, **given}.items() if value}
    if len(tags) > MOST_TAGS:
        raise InputError(f"A run can have {MOST_TAGS} tags, not {len(tags)}. Leave some out.")
    return tags


def check_key(key: object) -> None:
    if not (isinstance(key, str) and _KEY.fullmatch(key)):
        raise InputError(
            f"{str(key)[:80]!r} cannot be a tag's key. Use up to 64 letters, digits, dots, dashes"
            " and underscores, as in team or ci.job."
        )


def _pair(text: object) -> tuple[str, str]:
    key, equals, value = str(text).partition("=")
    if not equals:
        raise InputError(f"The tag {key[:80]!r} has no value. Write KEY=VALUE, as in team=search.")
    return key.strip(), value.strip()
