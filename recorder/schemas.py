"""Structured output: one check of a schema, and of answers against it, for every backend.

Nothing is ever fetched: a `$ref` that leaves the schema makes the schema invalid.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache
from itertools import islice, product
from typing import Any

import jsonschema
import msgspec
import referencing.exceptions
import referencing.jsonschema
from jsonschema import ValidationError, validators

from flowtape._recorder import values

MOST_PROBLEMS = 10
PATTERN_SECONDS = 1.0
# Compiling writes out each repeat that is required, at some hundred bytes for each character.
LONGEST_PATTERN = 100_000

_DRAFTS = (
    jsonschema.Draft7Validator,
    jsonschema.Draft201909Validator,
    jsonschema.Draft202012Validator,
)
# Keywords that no validator acts on by itself, but that are no typo.
_PASSIVE = """$schema $id id $anchor $dynamicAnchor $recursiveAnchor $vocabulary $comment $defs
    definitions title description default examples deprecated readOnly writeOnly then else
    minContains maxContains contentEncoding contentMediaType contentSchema nullable discriminator"""
_KEYWORDS = {*_PASSIVE.split(), *(keyword for draft in _DRAFTS for keyword in draft.VALIDATORS)}
_COERCED = ("number", "integer", "boolean", "array", "object")
_FENCED = re.compile(r"```(?:json)?[ \t]*\r?\n(.*?)```", re.DOTALL)
# In a JavaScript pattern these are about ASCII alone, and `$` does not match before a last newline.
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\$")
_REPEAT_OR_ATOM = re.compile(
    rf"\{{0*([0-9]{{1,12}}+)[0-9,]{{0,40}}+\}}|{_TOKEN.pattern}|.", re.DOTALL
)
_INSIDE_A_CLASS = {r"\w": "a-zA-Z_0-9", r"\d": "0-9"}
_OUTSIDE_A_CLASS = {"$": r"\Z", "[^]": "(?s:.)"} | {f"\\{c}": f"(?a:\\{c})" for c in "wWdDbB"}


class InvalidSchema(Exception):
    """The script's schema cannot be used."""


class Mismatch(ValueError):
    """An answer does not fit. The message is written for the model."""


class Schema:
    """A schema that has been checked."""

    def __init__(self, schema: Any) -> None:
        if not isinstance(schema, dict) or schema.get("type") != "object":
            raise InvalidSchema("its root must have type: 'object'")
        self.schema = schema
        # Claude Code's schemas are draft 7; those that Python libraries write are newer.
        newer = any(isinstance(part.get("prefixItems"), list) for part in values.objects_in(schema))
        draft: Any = jsonschema.Draft202012Validator if newer else jsonschema.Draft7Validator
        try:
            if isinstance(schema.get("$schema"), str):
                draft = validators.validator_for(schema, default=draft)
            draft.check_schema(schema, format_checker=None)
            _check_parts(schema, draft)
        except jsonschema.SchemaError as error:
            raise InvalidSchema(f"{error.json_path}: {error.message}") from None
        except RecursionError:
            raise InvalidSchema("it is nested too deeply") from None
        except (ValueError, AttributeError) as error:
            # What the libraries raise for a malformed URL, pattern or id.
            raise InvalidSchema(f"it cannot be read ({error})") from None
        self._validator = _extended(draft)(schema, registry=referencing.Registry())

    def accept(self, answer: Any) -> Any:
        """Return the value that an answer, decoded or not, stands for."""
        try:
            value = _decode(answer) if isinstance(answer, str) else values.plain(answer)
        except values.UnfitValue as error:
            raise Mismatch(f"The answer {error}.") from None
        if not self._problems(value):
            return value
        value = self._coerce(value)
        if problems := self._problems(value):
            raise Mismatch("\n".join(problems))
        return value

    def _problems(self, value: Any) -> list[str]:
        try:
            errors = islice(self._validator.iter_errors(value), MOST_PROBLEMS)
            return [f"{error.json_path}: {_shorten(error.message)}" for error in errors]
        except (RecursionError, re.error, referencing.exceptions.Unresolvable) as error:
            raise InvalidSchema(f"it cannot be applied ({error})") from None

    def _coerce(self, value: Any) -> Any:
        """Models often quote a top-level property's value. Claude Code forgives that."""
        if not isinstance(value, dict):
            return value
        coerced = dict(value)
        for name, part in self.schema.get("properties", {}).items():
            wanted = part.get("type") if isinstance(part, dict) else None
            if wanted in _COERCED and isinstance(value.get(name), str):
                with suppress(values.UnfitValue):
                    coerced[name] = values.parse(value[name])
        return coerced


def as_text(answer: Any) -> str:
    """Return an answer as the model would have written it."""
    return answer if isinstance(answer, str) else msgspec.json.encode(answer).decode()


def _decode(text: str) -> Any:
    try:
        return values.parse(text)
    except values.UnfitValue:
        if blocks := _FENCED.findall(text):
            return values.parse(blocks[-1])
        raise


def _shorten(message: str) -> str:
    return message if len(message) <= 400 else f"{message[:200]} ... {message[-200:]}"


def _check_parts(schema: dict[str, Any], draft: Any) -> None:
    """Refuse what a metaschema lets through: typos, bad patterns and references to nowhere."""
    dialect = referencing.jsonschema.specification_with(draft.ID_OF(draft.META_SCHEMA))
    root = dialect.create_resource(schema)
    parts = [(root, referencing.Registry().resolver_with_root(root))]
    for part, resolver in parts:
        if not isinstance(contents := part.contents, dict):
            continue
        if unknown := [name for name in contents if name not in _KEYWORDS]:
            raise InvalidSchema(f"{unknown[0]!r} is not a JSON Schema keyword")
        if "pattern" in contents:
            _compile(contents["pattern"])
        for pattern in contents.get("patternProperties", ()):
            _compile(pattern)
        if "$ref" in contents:
            try:
                resolver.lookup(contents["$ref"])
            except (referencing.exceptions.Unresolvable, ValueError, TypeError, AttributeError):
                raise InvalidSchema(f"$ref {contents['$ref']!r} is not within the schema") from None
        parts += ((inner, resolver.in_subresource(inner)) for inner in part.subresources())


def _as_javascript_means_it(token: re.Match[str]) -> str:
    text = token[0]
    if text in _OUTSIDE_A_CLASS or not text.startswith("["):
        return _OUTSIDE_A_CLASS.get(text, text)
    return re.sub(r"\\.", lambda escape: _INSIDE_A_CLASS.get(escape[0], escape[0]), text)


def _is_too_long(pattern: str) -> bool:
    size, last, group_starts = 0, 0, []
    for token in _REPEAT_OR_ATOM.finditer(pattern[: LONGEST_PATTERN + 1]):
        if token[1]:
            size += last * max(int(token[1]) - 1, 0)
            last *= max(int(token[1]), 1)
        else:
            group_starts += [size] if token[0] == "(" else []
            size += 1
            last = size - group_starts.pop() if token[0] == ")" and group_starts else 1
        if size > LONGEST_PATTERN:
            return True
    return len(pattern) > LONGEST_PATTERN


@cache
def _compile(pattern: str) -> Any:
    # Unlike `re`, this knows JavaScript's \p{L} and (?<name>), and can be given a deadline.
    import regex

    if _is_too_long(pattern):
        raise InvalidSchema(
            f"the pattern {pattern[:200]!r} is longer than {LONGEST_PATTERN:,} characters with its"
            " repeats written out; use minLength"
        )
    try:
        return regex.compile(_TOKEN.sub(_as_javascript_means_it, pattern))
    except regex.error as error:
        raise InvalidSchema(f"the pattern {pattern!r} is invalid: {error}") from None


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(_compile(pattern).search(text, timeout=PATTERN_SECONDS))
    except TimeoutError:
        return False


def _pattern(validator: Any, pattern: str, value: Any, _: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, parts: Any, value: Any, _: Any) -> Iterator[Any]:
    for pattern, name in product(parts, value if isinstance(value, dict) else ()):
        if _matches(pattern, name):
            yield from validator.descend(value[name], parts[pattern], path=name)


def _additional_properties(validator: Any, others: Any, value: Any, schema: Any) -> Any:
    """The library's own would match patternProperties with `re`."""
    pairs = product(schema.get("patternProperties", ()), value if isinstance(value, dict) else ())
    named = {*schema.get("properties", ()), *(name for key, name in pairs if _matches(key, name))}
    check = jsonschema.Draft7Validator.VALIDATORS["additionalProperties"]
    return check(validator, others, value, {"properties": named})


def _multiple_of(validator: Any, step: Any, value: Any, _: Any) -> Iterator[ValidationError]:
    # As decimals: in binary, 0.3 is no multiple of 0.1.
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


@cache
def _extended(draft: Any) -> Any:
    check_type = draft.VALIDATORS["type"]

    def nullable_type(validator: Any, types: Any, value: Any, schema: Any) -> Any:
        allowed = value is None and schema.get("nullable") is True
        return () if allowed else check_type(validator, types, value, schema)

    keywords = {
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "type": nullable_type,
    }
    return validators.extend(draft, keywords)  # type: ignore[no-untyped-call]
