"""Classes as schemas.

pydantic and msgspec are imported only for a script that hands over one of their kinds of value.
"""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

from flowtape._recorder import values


@cache
def shape_of(cls: type) -> tuple[Any, Callable[[str], Any]]:
    """Return a class's JSON Schema, and the function that makes an instance from JSON text."""
    if hasattr(cls, "__pydantic_validator__"):
        from pydantic import TypeAdapter

        adapter: TypeAdapter[Any] = TypeAdapter(cls)
        return _with_object_root(adapter.json_schema()), adapter.validate_json

    import msgspec

    try:
        return _with_object_root(msgspec.json.schema(cls)), msgspec.json.Decoder(cls).decode
    except TypeError as error:
        raise TypeError(
            f"{cls.__name__} will not do as a schema. Use a pydantic model, or a dataclass whose"
            f" fields are of JSON's types or are dataclasses. ({error})"
        ) from None


def _with_object_root(schema: dict[str, Any]) -> Any:
    """Model APIs want the root to be an object, and not a reference to one."""
    if reference := schema.pop("$ref", None):
        definitions, name = schema.pop("$defs"), reference.rpartition("/")[2]
        root = definitions[name]
        if json.dumps(reference) not in json.dumps(definitions):
            del definitions[name]
        schema = {**root, "$defs": definitions} if definitions else root
    return values.from_python(schema)
