"""How records are written as text. A field's name, and a type's tag, are part of the stored format."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field, inspect

T = TypeVar("T")
FORMAT = "2"
_UNKNOWN = "_"


class Stored(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Fields are replaced and never changed in place, so a shallow copy shows what has been edited."""

    newer_fields: dict[str, Any] | None = field(default=None, name=_UNKNOWN)  # Written back as they were read.


_encode = msgspec.json.Encoder().encode


def encode(value: object) -> str:
    """JSON in ASCII, which a database takes whatever its character set: LATIN1 has no "€", and utf8mb3 no emoji."""
    text = _encode(value).decode()
    if f'"{_UNKNOWN}":' in text:
        text = _encode(_unfold(msgspec.to_builtins(value))).decode()
    return text if text.isascii() else re.sub(r"[^\0-\x7f]+", lambda found: json.dumps(found[0])[1:-1], text)


def decoder(kind: Any) -> Callable[[str], Any]:
    decode = msgspec.json.Decoder(kind).decode

    def read(text: str) -> Any:
        try:
            return decode(text)
        except msgspec.ValidationError:  # A newer release may have added fields.
            return msgspec.convert(_fold(inspect.type_info(kind), msgspec.json.decode(text)), kind)

    return read


def decode_marked(text: str, decode: Callable[[str], T]) -> T:
    """Read text that starts with the number of its format."""
    if not text.startswith(FORMAT + "{"):
        raise msgspec.DecodeError(f"its format is not {FORMAT}, so a newer release may have written it")
    return decode(text[1:])


def _fold(kind: Any, value: Any) -> Any:
    """Move the fields that a type does not have into its `newer_fields`, at any depth."""
    if isinstance(kind, inspect.UnionType):
        for each in kind.types:
            value = _fold(each, value)
    elif isinstance(kind, inspect.CollectionType) and isinstance(value, list):
        return [_fold(kind.item_type, item) for item in value]
    elif isinstance(kind, inspect.DictType) and isinstance(value, dict):
        return {name: _fold(kind.value_type, item) for name, item in value.items()}
    elif isinstance(kind, inspect.StructType) and isinstance(value, dict) and value.get(kind.tag_field) == kind.tag:
        types: dict[Any, Any] = {kind.tag_field: None, **{each.encode_name: each.type for each in kind.fields}}
        unknown = {name: item for name, item in value.items() if name not in types}
        known = {name: _fold(types[name], item) for name, item in value.items() if name in types}
        return {**known, _UNKNOWN: unknown} if unknown else known
    return value


def _unfold(value: Any) -> Any:
    if isinstance(value, dict):
        return {**{k: _unfold(item) for k, item in value.items() if k != _UNKNOWN}, **value.get(_UNKNOWN, {})}
    return list(map(_unfold, value)) if isinstance(value, list | tuple) else value
