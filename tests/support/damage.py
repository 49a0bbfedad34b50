"""Seeded changes to data that another program or machine sends."""

import json

ODD_VALUES = (
    *(None, True, -1, 0, 1e308, 2**70, "", "\ud83d", "\0", "../..", "x" * 5000, [], {}, [None]),
    *("9999-12-31T23:59:59Z", "2020-01-01", "result", "failed", "completed", "error", "cached"),
    json.loads("[" * 300 + "]" * 300),
)


def with_odd_value(value, chance, odd=ODD_VALUES):
    """Replace or remove one part of a value, in place."""
    if not (value and isinstance(value, dict | list)):
        return chance.choice(odd)
    place = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.2:
        del value[place]
    else:
        goes_deeper = chance.random() < 0.8
        value[place] = with_odd_value(value[place] if goes_deeper else None, chance, odd)
    return value


def damaged_json(value, chance):
    """Return a value's JSON with an odd part, a wrong byte or its end missing."""
    text = json.dumps(value).encode()
    cut = chance.randrange(len(text))
    match chance.choice(["cut", "byte", *["value"] * 6]):
        case "cut":
            return text[:cut]
        case "byte":
            return text[:cut] + chance.randbytes(1) + text[cut + 1 :]
    return json.dumps(with_odd_value(json.loads(text), chance)).encode()
