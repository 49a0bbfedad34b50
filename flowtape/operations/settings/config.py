"""Settings: flags, then FLOWTAPE_* variables, then the project's flowtape.toml, then the user's.

A project may come from someone else. Until it is trusted, its file can only tighten, and that
holds too for what a resumed run once took from it.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from flowtape._recorder.context import Context
from flowtape._recorder.errors import InputError
from flowtape._recorder.journal.model import Run
from flowtape._recorder.project import how_to_trust
from flowtape._recorder.redaction import Redact, redactor_for
from flowtape._recorder.settings import DRY, Settings
from flowtape.operations.settings import config_files
from flowtape.operations.settings.config_files import SETTINGS, TABLES, Layer
from flowtape.operations.settings.project_settings import Entries, Key
from flowtape.operations.settings.trust import trust_of

Notices = list[tuple[str, str]]

MOST_OBJECTIONS = 8
# The codes of the notices that `choose` gives.
SET_ASIDE = ("untrusted-settings", "command-hidden")


class Chosen(Struct, frozen=True):
    settings: Settings
    # What was set aside, as codes and messages.
    notices: Notices


def is_trusted(context: Context, given: Mapping[str, Any]) -> bool:
    """Say whether the context's project is trusted, for a command with these flags."""
    asked = {"trust_project": given.get("trust_project")}
    layer = config_files.from_options(asked) or config_files.from_variables(
        {name: text for name, text in context.environment.items() if name.endswith("TRUST_PROJECT")}
    )
    return bool(layer["trust_project"] if layer else trust_of(context, context.cwd).trusted)


def settings_for(context: Context, given: Mapping[str, Any], kept: Layer | None = None) -> Settings:
    return choose(context, given, kept).settings


def own_settings(context: Context) -> Settings:
    """Return what the user's own file says, if it can be read. Its secrets are to be hidden too."""
    try:
        return msgspec.convert(_layer(_entries(config_files.from_user(context))), Settings)
    except InputError:
        return Settings()


def redactor(context: Context, run: Run | None = None) -> Redact:
    """Return what hides, from a reader, the secrets that are known here or that the run names."""
    recorded = (each.started.settings for each in run.attempts) if run else ()
    return redactor_for(context.environment, own_settings(context), *recorded)


def without_project(context: Context) -> Layer:
    """Return what the user's own file and the variables say."""
    user = _entries(config_files.from_user(context))
    variables = _entries(config_files.from_variables(context.environment))
    return _layer(user | variables | _stored(_base_urls(context.environment)))


def choose(
    context: Context,
    given: Mapping[str, Any],
    kept: Layer | None = None,
    *,
    has_expectations: bool = False,
) -> Chosen:
    """Return an attempt's settings. `kept` are a resumed run's, which only `given` overrides.

    `has_expectations` says that the result is to be checked with --expect.
    """
    flags = _entries(config_files.from_options(given))
    variables = _entries(config_files.from_variables(context.environment))
    user = _entries(config_files.from_user(context))
    project = _entries(config_files.from_project(context))
    old, notices = _entries(kept or {}), []
    urls = _base_urls(context.environment)
    trusted = is_trusted(context, given)

    marked = (kept or {}).get("from_project", ())
    taken = {key: value for key, value in old.items() if ".".join(key) in marked}
    own = _merged(user, {}, variables, _without(old, taken), flags) | urls
    capped = _merged(user, project, variables, old, flags).get(("max_cost",)) is not None
    refused: dict[Key, str] = {}
    if project or taken:
        from flowtape.operations.settings.project_settings import objections

        # What a flag, a variable or the run itself overrides has no effect, and needs no note.
        decided = {key for key in (*flags, *variables, *old) if key[0] in ("backend", "model")}
        project = _without(project, decided)
        if trusted:
            refused = dict(objections(_scalars(project), own, capped=capped))
        else:
            lost = dict(objections(taken, own, capped=capped))
            refused = dict(objections(project, own, capped=capped))
            old, project = _without(old, lost), _without(project, refused)
            backend = _merged(user, project, variables, old, flags).get(("backend",))
            _refuse_remapping(context, lost | refused, backend)
            if has_expectations and project.get(("backend",)) == DRY and ("backend",) not in own:
                what = "may not choose dry, whose placeholders could pass --expect. Give --backend"
                raise InputError(_not_trusted(context, what))
            notices += _set_aside(context, [*(lost | refused).values()])
    notices += _restore_hidden(old, user | variables, flags, context.environment)
    merged = _merged(user, project, variables, old, flags)
    if merged.get(("backend",)) != DRY:
        merged |= _stored(urls)

    # These are judged again on a resume, when the trust may be gone, or a cap on cost be new.
    doubtful = [*taken, *(key for key in project if key in refused or key[0] in TABLES)]
    from_project = {".".join(key) for key in doubtful if key in merged and key not in flags}
    from_project -= {".".join(key) for key in own if merged.get(key) == own[key]}
    layer = _layer(merged) | {"trust_project": trusted, "from_project": sorted(from_project)}
    return Chosen(msgspec.convert(layer, Settings), notices)


def _merged(
    user: Entries, project: Entries, variables: Entries, kept: Entries, flags: Entries
) -> Entries:
    # People add a price or an alias in order to resume, so in tables a file overrides `kept`.
    return kept | user | project | variables | _scalars(kept) | flags


def _scalars(entries: Entries) -> Entries:
    return {key: value for key, value in entries.items() if key[0] not in TABLES}


def _without(entries: Entries, keys: Mapping[Key, Any] | set[Key]) -> Entries:
    return {key: value for key, value in entries.items() if key not in keys}


def _entries(layer: Layer) -> Entries:
    """Take tables apart, since each of their entries is overridden, or set aside, by itself."""
    entries: Entries = {}
    for name, value in layer.items():
        if name == "aliases":
            entries |= {(name, of, key): each for of in value for key, each in value[of].items()}
        elif name in TABLES:
            entries |= {(name, key): each for key, each in value.items()}
        elif name in SETTINGS:
            entries[name,] = value
    return entries


def _layer(entries: Entries) -> Layer:
    layer: Layer = {}
    for (*tables, name), value in entries.items():
        table = layer
        for each in tables:
            table = table.setdefault(each, {})
        table[name] = value
    return layer


def _refuse_remapping(context: Context, objections: dict[Key, str], backend: str | None) -> None:
    """Set aside, an alias could leave calls to a far dearer model than the project counts on."""
    for key, what in objections.items():
        if key[:2] == ("aliases", backend) and key[2] != "default" and backend != DRY:
            raise InputError(_not_trusted(context, f"may not {what}"))


def _not_trusted(context: Context, what: str) -> str:
    file = config_files.project_file(context) or "its flowtape.toml"
    advice = how_to_trust(context.cwd, context.environment)
    return f"The project is not trusted, so {file} {what}. {advice}"


def _set_aside(context: Context, objections: list[str]) -> Notices:
    if not objections:
        return []
    listed = ", ".join(objections[:MOST_OBJECTIONS]) + ", ..." * (len(objections) > MOST_OBJECTIONS)
    return [("untrusted-settings", _not_trusted(context, f"does not {listed}"))]


def _base_urls(environment: Mapping[str, str]) -> Entries:
    urls = {
        ("endpoints", backend): environment.get(f"{backend.upper()}_BASE_URL", "").strip()
        for backend in ("anthropic", "openai")
    }
    return {key: url for key, url in urls.items() if url}


def _stored(urls: Entries) -> Entries:
    """Base URLs are journalled, so that a resume from another shell reaches the same server."""
    if not urls:
        return {}
    from flowtape._recorder.redaction import stored_endpoint

    return {key: stored_endpoint(key[1], url) for key, url in urls.items()}


def _restore_hidden(
    kept: Entries, here: Entries, flags: Entries, environment: Mapping[str, str]
) -> Notices:
    """Mend what the journal has only redacted, from the settings `here`, or else do without it."""
    if not kept:
        return []
    from flowtape._recorder.redaction import HIDDEN, for_journal

    for name in ("allow_tools", "allow_exec"):
        if rules := kept.get((name,)):
            kept[name,] = [rule for rule in rules if HIDDEN not in rule]
    if ("command",) in flags or HIDDEN not in (stored := kept.get(("command",), "")):
        return []
    command = here.get(("command",))
    is_same = for_journal(Settings(command=command), environment).command == stored
    kept["command",] = command if is_same else None
    message = f"Give --command again: it held a secret, which was not stored ({stored})."
    return [] if is_same else [("command-hidden", message)]
