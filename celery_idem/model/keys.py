"""Decides which calls are the same job. Any change to a digest here makes stores forget their keys."""

import enum
import json
import os
from binascii import b2a_base64
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from decimal import Context, Decimal
from hashlib import blake2b
from typing import Any, Final
from uuid import UUID

from ..errors import BadArguments
from . import codec
from .specs import JobSpec


class PerCall(enum.Enum):
    PER_CALL = "PER_CALL"


PER_CALL: Final = PerCall.PER_CALL
KeyOption = str | Sequence[str] | Callable[..., Any] | PerCall | None

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest(*parts: str) -> str:
    return blake2b("\0".join(parts).encode(errors="surrogatepass"), digest_size=16).hexdigest()


def scoped(key: str, scope: str | None) -> str:
    return digest(key, "scope", scope) if scope else key


def set_key(spec: JobSpec, key: str) -> JobSpec:
    """Give a spec this key, within its scope."""
    spec.key, spec.unscoped = scoped(key, spec.scope), key if spec.scope else ""
    return spec


def nonce(size: int = 12) -> str:
    """So many random bytes, as text."""
    return b2a_base64(os.urandom(size), newline=False).decode()


def new_id() -> str:
    """What `str(uuid4())` gives, in a third of the time."""
    digits = os.urandom(16).hex()
    return as_id(f"{digits[:12]}4{digits[13:16]}8{digits[17:]}")


def as_id(digits: str) -> str:
    """Spell 32 hexadecimal digits as a UUID."""
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def message_key(id: str) -> str:
    """The key of the relay for the Celery message with this id."""
    return digest("message", id)


def canonical(value: Any) -> str:
    """One spelling for all values that a worker would receive as equal."""
    try:
        return _canonical(_plain(value))
    except RecursionError:
        raise BadArguments("they are nested too deeply") from None


def _plain(value: Any) -> Any:
    kind = type(value)
    if kind is int or kind is str or kind is bool or value is None:
        return value
    if kind is float:
        return int(value) if value.is_integer() else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key if type(key) is str else _dict_key(key): _plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return {"__set__": sorted(map(canonical, value))}
    if isinstance(value, Decimal):
        return {"__decimal__": str(value.normalize(Context(prec=len(value.as_tuple().digits) or 1)) or 0)}
    if isinstance(value, UUID):
        return {"__uuid__": value.hex}
    if isinstance(value, datetime):
        return {"__datetime__": (value.astimezone(timezone.utc) if value.tzinfo else value).isoformat()}
    if isinstance(value, bytes):
        return {"__bytes__": value.hex()}
    return _plain(json.loads(codec.dumps(value)))


def _dict_key(key: Any) -> str:
    return str(next(iter(json.loads(codec.dumps({key: 0})))))


def checked_key(key: Any, owner: str) -> str:
    parts = key if isinstance(key, list | tuple) else [key]
    if all(part is None or (isinstance(part, str | bytes | dict | list) and not part) for part in parts):
        raise BadArguments(f"The key of {owner} came out as {key!r}; such calls cannot share one job")
    return canonical(key)


def chosen_key(key: Any, owner: str) -> str:
    """A key that a caller passes. It often comes from a URL or a header, so 42 and "42" are the same."""
    if key is None or key == "":
        raise BadArguments(f"The key given for {owner} is {key!r}. Pass a value, or leave the option out.")
    return checked_key(as_type(key, str), owner)


def as_type(value: Any, kind: type | None) -> Any:
    """The value as its annotated type, if that loses nothing."""
    if kind is None or type(value) is kind or not isinstance(value, str | int | float | Decimal | UUID):
        return value
    if isinstance(value, bool) and kind is not int:  # "False" would be true.
        return value
    if isinstance(value, enum.Enum):
        return as_type(value.value, kind)
    with suppress(ValueError, ArithmeticError):
        if kind is int and not isinstance(value, str | UUID):
            return int(value) if int(value) == value else value
        converted = kind(text := str(value))
        return converted if _spells(text, converted, isinstance(value, str)) else value
    return value


def _spells(text: str, converted: Any, was_text: bool) -> bool:
    """Python also reads "00742", " 742" and "7_42" as 742, but a postcode or an account is not that number."""
    if isinstance(converted, UUID):
        return was_text and text.lower().strip("{}").removeprefix("urn:uuid:").replace("-", "") == converted.hex
    if isinstance(converted, Decimal) and (not was_text or "e" not in text.lower()):
        return not was_text or text == format(converted, "f")
    return text == str(converted)
