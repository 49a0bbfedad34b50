"""Tells agent programs about a schema, in forms that they accept.

A form may allow more than the schema does, since the engine checks each answer against that.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

Schema = dict[str, Any]

# What every draft, both clients and OpenAI's strict mode read alike.
_PLAIN = ("type", "enum", "const", "description", "title", "minItems", "maxItems")
_BOUNDS = ("minimum", "maximum")
_DEFINITIONS = ("$defs", "definitions")
_LOCAL_REFERENCE = re.compile(r"#(/(\$defs|definitions)/[\w.-]+)?")
# Anthropic's rule for the names of a tool's parameters.
_PARAMETER_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
# Strict mode refuses a name or an enum member that JSON would have to escape.
_NEEDS_ESCAPE = re.compile(r'["\\\x00-\x1f]')


def outline(schema: Schema) -> Schema:
    """Return the schema as a tool's input. If that loses anything, the description has it all."""
    shown = _root_outline(schema)
    if unfit := [
        name for name in shown.get("properties", ()) if not _PARAMETER_NAME.fullmatch(name)
    ]:
        for name in unfit:
            del shown["properties"][name]
        shown["additionalProperties"] = True
    return _described(shown, schema)


def _root_outline(schema: Schema) -> Schema:
    shown = _outline(schema) | {"type": "object"}
    # Neither vendor's API takes alternatives at the top.
    shown.pop("anyOf", None)
    return shown


def _described(shown: Schema, schema: Schema) -> Schema:
    whole = {key: value for key, value in schema.items() if key != "$schema"} | {"type": "object"}
    if shown != whole:
        shown["description"] = f"Must fit this JSON Schema: {msgspec.json.encode(whole).decode()}"
    return shown


def _outline(schema: Any) -> Schema:
    if not isinstance(schema, dict):
        return {}
    shown = {key: schema[key] for key in (*_PLAIN, *_BOUNDS) if key in schema}
    if schema.get("nullable") is True and "type" in shown and "null" not in _types(shown):
        shown["type"] = [*_types(shown), "null"]
    for key in ("properties", *_DEFINITIONS):
        if isinstance(schema.get(key), dict):
            shown[key] = {name: _outline(part) for name, part in schema[key].items()}
    if isinstance(schema.get("required"), list):
        shown["required"] = schema["required"]
    if _LOCAL_REFERENCE.fullmatch(str(schema.get("$ref"))):
        shown["$ref"] = schema["$ref"]
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        shown["anyOf"] = [_outline(branch) for branch in branches]
    # Beside these two, `items` and `additionalProperties` are about the remainder only.
    if isinstance(schema.get("items"), dict) and "prefixItems" not in schema:
        shown["items"] = _outline(schema["items"])
    if "patternProperties" in schema:
        shown["additionalProperties"] = True
    elif (others := schema.get("additionalProperties")) is not None:
        shown["additionalProperties"] = others if isinstance(others, bool) else _outline(others)
    return shown


class _OpenEndedError(Exception):
    """Strict mode cannot say "any value" or "any keys"."""


def strict(schema: Schema) -> Schema | None:
    """Return the schema for OpenAI's strict mode, where null stands for a property left out.

    None if that mode would rule out answers that the schema wants, or is known to refuse it.
    """
    try:
        shown = _strict(_described(_root_outline(schema), schema), schema)
    except _OpenEndedError:
        return None
    return shown if _is_within_strict_limits(shown) else None


def _is_within_strict_limits(schema: Schema) -> bool:
    parts = list(_parts(schema, depth=1))
    names = [name for part, _ in parts for name in part.get("properties", ())]
    members = [member for part, _ in parts for member in part.get("enum", ())]
    texts = [text for text in (*names, *members) if isinstance(text, str)]
    long_enums = (part["enum"] for part, _ in parts if len(part.get("enum", ())) > 250)
    return (
        not any(map(_NEEDS_ESCAPE.search, texts))
        and all(depth <= 10 for part, depth in parts if part.keys() & {"properties", "items"})
        and len(names) <= 5000
        and len(members) <= 1000
        and sum(map(len, texts)) <= 120_000
        and all(sum(len(str(member)) for member in enum) <= 15_000 for enum in long_enums)
    )


def _parts(schema: Schema, depth: int) -> Iterator[tuple[Schema, int]]:
    """Yield a strict schema and all those within it, each with its level of nesting."""
    yield schema, depth
    for key in _DEFINITIONS:
        for part in schema.get(key, {}).values():
            yield from _parts(part, 1)
    for part in schema.get("anyOf", ()):
        yield from _parts(part, depth)
    for part in filter(None, (*schema.get("properties", {}).values(), schema.get("items"))):
        yield from _parts(part, depth + 1)


def _strict(schema: Schema, root: Schema) -> Schema:
    if "$ref" in schema and schema.get("type") != "object":
        return {"$ref": schema["$ref"]}
    result = dict(schema)
    for key in _DEFINITIONS:
        if key in schema:
            result[key] = {name: _strict(part, root) for name, part in schema[key].items()}
    if "anyOf" in schema:
        return {"anyOf": [_strict(branch, root) for branch in schema["anyOf"]]}
    if "const" in result:
        result["enum"] = [result.pop("const")]
    if "type" not in schema:
        if not all(isinstance(member, str) for member in result.get("enum", [None])):
            raise _OpenEndedError
        result["type"] = "string"
    if "array" in _types(result):
        result["items"] = _strict(schema.get("items", {}), root)
    if "object" in _types(result):
        result |= _strict_object(schema, root)
    return result


def _strict_object(schema: Schema, root: Schema) -> Schema:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not properties or schema.get("additionalProperties") or set(required) - set(properties):
        raise _OpenEndedError
    parts = {name: _strict(part, root) for name, part in properties.items()}
    for name, part in parts.items():
        if name in required or _takes_null(part, root):
            continue
        if "type" in part and "enum" not in part:
            parts[name] = part | {"type": [*_types(part), "null"]}
        else:
            parts[name] = {"anyOf": [part, {"type": "null"}]}
    return {"properties": parts, "required": list(parts), "additionalProperties": False}


def without_filler_nulls(value: Any, schema: Schema) -> Any:
    """Undo `strict` on an answer: drop the nulls that stand for properties left out."""
    root = _outline(schema)
    return _without_filler_nulls(value, root, root)


def _without_filler_nulls(value: Any, schema: Schema, root: Schema) -> Any:
    shapes = _alternatives(schema, root)
    if isinstance(value, list):
        items = {"anyOf": [shape["items"] for shape in shapes if "items" in shape]}
        return [_without_filler_nulls(item, items, root) for item in value]
    if isinstance(value, dict):
        for shape in shapes:
            parts, required = shape.get("properties", {}), shape.get("required", ())
            if parts and value.keys() <= parts.keys():
                return {
                    name: _without_filler_nulls(item, parts[name], root)
                    for name, item in value.items()
                    if item is not None or name in required or _takes_null(parts[name], root)
                }
    return value


def _alternatives(schema: Schema, root: Schema) -> list[Schema]:
    """Return the schema and all that its references and anyOf lead to."""
    found = [schema]
    for shape in found:
        further = list(shape.get("anyOf", ()))
        if "$ref" in shape:
            target = root
            for step in shape["$ref"].split("/")[1:]:
                target = target.get(step, {})
            further.append(_outline(target))
        found += [part for part in further if part not in found]
    return found


def _takes_null(schema: Schema, root: Schema) -> bool:
    shapes = _alternatives(schema, root)
    return any("null" in _types(shape) and None in shape.get("enum", [None]) for shape in shapes)


def _types(schema: Schema) -> list[str]:
    kind = schema.get("type", [])
    return kind if isinstance(kind, list) else [kind]
