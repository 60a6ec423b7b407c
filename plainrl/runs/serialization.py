"""Store a row's values in JSON without changing their types. A value that JSON lacks becomes {"$type", "value"}."""

import base64
import datetime
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

TYPE_KEY = "$type"
# For each type, the functions that convert an instance to JSON types and back.
CONVERTERS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    **{kind: (list, kind) for kind in (tuple, set, frozenset)},
    **{kind: (str, kind) for kind in (float, Decimal, Fraction)},
    **{kind: (kind.isoformat, kind.fromisoformat) for kind in (datetime.datetime, datetime.date, datetime.time)},
    datetime.timedelta: (
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    bytes: (lambda data: base64.b64encode(data).decode(), base64.b64decode),
    dict: (lambda mapping: list(map(list, mapping.items())), dict),
}
DECODERS = {kind.__name__: decode for kind, (_, decode) in CONVERTERS.items()}


def encode_value(value: Any) -> Any:
    """An array becomes a list. Of an instance of any other class, only the name of the class is stored."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return list(map(encode_value, value))
    if isinstance(value, dict) and all(isinstance(key, str) and key != TYPE_KEY for key in value):
        return {key: encode_value(item) for key, item in value.items()}
    for kind, (encode, _) in CONVERTERS.items():
        if isinstance(value, kind):
            return {TYPE_KEY: kind.__name__, "value": encode_value(encode(value))}
    return {TYPE_KEY: type(value).__name__}


def decode_value(value: Any) -> Any:
    """Invert `encode_value`. Raise ValueError for a value that was not stored."""
    if not isinstance(value, dict):
        return list(map(decode_value, value)) if isinstance(value, list) else value
    if TYPE_KEY not in value:
        return {key: decode_value(item) for key, item in value.items()}
    if "value" not in value:
        raise ValueError(f"a value of type {value[TYPE_KEY]} was not stored")
    return DECODERS[value[TYPE_KEY]](decode_value(value["value"]))
