"""Turns arguments, results and exceptions into stored text, and back."""

import json
import sys
import traceback
from base64 import b64decode, b64encode
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from inspect import getmembers, ismemberdescriptor
from typing import Any
from uuid import UUID

from celery.exceptions import SoftTimeLimitExceeded
from celery.result import ResultBase
from celery.utils.serialization import create_exception_cls
from kombu import serialization
from kombu.exceptions import ContentDisallowed, DecodeError
from kombu.utils.json import JSONEncoder, object_hook
from msgspec.structs import replace

from ..errors import BadArguments, ConfigError, DamagedRecord, ResultUnavailable
from .specs import Failure

LARGEST = 16 * 2**20
# Stored text is kombu's JSON, unless it starts with one of these marks.
OTHER_FORMAT = "!"
UNAVAILABLE = "?"
EXACT = "="  # JSON in which each container names its type.
REFERENCE = "@"  # Followed by "owner/part/size": the text is in that part.
SIGNED = f"{OTHER_FORMAT}application/data "  # By Celery's `auth` serializer.
CUT = " [...] "  # What `printable` leaves of a middle.
SECRET = "\t"  # Follows a result that holds a secret, wherever that is handed on. JSON and base64 both skip it.
MASKED = "__masked__"  # An exception's attribute: its text with its job's secrets, and without.

_SCALARS = (type(None), bool, int, float, str, bytes, Decimal, UUID, datetime, date, time)  # kombu keeps these.
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, dict)}

_encode = JSONEncoder(separators=(",", ":")).encode
_decode = json.JSONDecoder(object_hook=object_hook).decode


def dumps(value: Any, serializer: str = "json", what: str = "The value") -> str:
    try:
        if serializer == "json":
            text: str = _encode(value)
        else:
            content_type, encoding, data = serialization.dumps(value, serializer)
            packed = b64encode(data.encode() if isinstance(data, str) else data).decode()
            text = f"{OTHER_FORMAT}{content_type} {encoding} {packed}"
    except SoftTimeLimitExceeded:
        raise
    except Exception as error:
        raise BadArguments(f"{what} cannot be stored: {describe(error)}. Use ids and plain values.") from error
    if len(text) > LARGEST:
        raise BadArguments(f"{what} cannot be stored: {len(text):,} bytes is above the limit of 16 MiB")
    return text


def dump_exactly(value: Any) -> str | None:
    """Text that reads back with the same types, such as tuples and numeric keys. None if there is no such text."""
    with suppress(BadArguments, RecursionError):
        tagged = _tagged(value)
        with suppress(BadArguments, DamagedRecord):
            if _tagged(loads(text := dumps(value))) == tagged:
                return text
        return EXACT + dumps(tagged)
    return None


def _tagged(value: Any, depth: int = 0) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if depth < 30 and kind in _CONTAINERS.values():
        return [kind.__name__, *(_tagged(item, depth + 1) for item in (value.items() if kind is dict else value))]
    if depth < 30 and isinstance(value, Enum | Exception) and _class(kind.__module__, kind.__qualname__) is kind:
        args = (value.value,) if isinstance(value, Enum) else value.args
        return ["instance", kind.__module__, kind.__qualname__, _tagged(args, depth + 1)]
    raise BadArguments(f"a {kind.__name__} would come back as something else")


def _untagged(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    tag, items = value[0], list(map(_untagged, value[1:]))
    if tag == "instance":
        kind = _class(*items[:2])
        return kind(*items[2]) if isinstance(kind, type) and issubclass(kind, Enum | Exception) else items[2][0]
    return timedelta(*items) if tag == "timedelta" else _CONTAINERS[tag](items)


def _class(module: str, name: str) -> Any:
    """Stored text must not be able to have anything imported."""
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def is_reference(text: str) -> bool:
    return text.startswith(REFERENCE)


def serializer_of(text: str) -> str | None:
    """The serializer that made this text, unless it is JSON."""
    content_type = text[1 : text.find(" ")] if text.startswith(OTHER_FORMAT) else None
    return serialization.registry.type_to_name.get(content_type)


def accepted_by(app: Any) -> list[str]:
    """The formats that Celery's own settings let this process read."""
    return [*app.conf.accept_content, *(app.conf.result_accept_content or ())]


def loads(text: str, accept: Collection[str] = ()) -> Any:
    """Read stored text. A format other than JSON must be in `accept`."""
    if text == "null":
        return None
    if text.startswith(UNAVAILABLE):
        raise ResultUnavailable(text[1:])
    try:
        if text.startswith(EXACT):
            return _untagged(_decode(text[1:]))
        if not text.startswith(OTHER_FORMAT):
            return _decode(text)
        content_type, encoding, packed = text[1:].split(" ")
        accepted = serialization.prepare_accept_content(accept)
        return serialization.loads(b64decode(packed), content_type, encoding, accept=accepted)
    except ContentDisallowed as error:
        raise ConfigError(f"{describe(error)}, as Celery's accept_content does not list it") from error
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError, DecodeError) as error:
        raise DamagedRecord(f"A stored value cannot be read: {describe(error)}") from error


def dump_result(value: Any, serializer: str, name: str) -> str:
    """Like `dumps`, but a value that cannot be stored becomes a note of the cause: the job still succeeded."""
    if value is None and serializer == "json":
        return "null"
    if isinstance(value, ResultBase) and serializer != "pickle":  # As Celery's result backends do.
        value = value.as_tuple()
    try:
        return dumps(value, serializer, f"The result of {name}")
    except SoftTimeLimitExceeded:  # It strikes once, and came too late to stop the body.
        return dump_result(value, serializer, name)
    except BadArguments as error:
        return unavailable(error)


def unavailable(cause: BaseException) -> str:
    """What stands in for a value that cannot be stored. It is ASCII, as all stored text is."""
    return UNAVAILABLE + describe(cause).encode("ascii", "backslashreplace").decode()


def join_results(results: Sequence[str], serializer: str, accept: Collection[str]) -> str:
    """The stored form of the list of these results."""
    if missing := next((text for text in results if text[0] == UNAVAILABLE), None):
        return missing
    if any(text[0] in (OTHER_FORMAT, EXACT) for text in results):
        joined = dump_result([loads(text, accept) for text in results], serializer, "a group")
        return joined + SECRET * any(SECRET in text for text in results)
    return f"[{','.join(results)}]"


def printable(text: str, limit: int) -> str:
    """Text that every store takes: no NUL or lone surrogates, and its middle cut out if it is long."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}{CUT}{text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def describe(error: BaseException) -> str:
    try:
        return printable(str(error), 2000)
    except Exception:
        return f"<unprintable {type(error).__name__}>"


def dump_error(error: BaseException) -> Failure:
    trace = ""
    if frames := error.__traceback__:
        # The frames that called the body are the same for every job.
        while frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith("celery_idem."):
            frames = frames.tb_next
        try:
            trace = printable("".join(traceback.format_exception(type(error), error, frames)), 8000)
        except Exception as second:
            trace = f"The traceback cannot be printed: {describe(second)}"
    name, module = (printable(str(text), 200) for text in (type(error).__qualname__, type(error).__module__))
    return Failure(name, module, describe(error), _detail(error.args, 2000), trace, _attributes(error))


def _detail(value: Any, room: int) -> str:
    """A part of an exception, if it can be stored and is small: every state of its job is written with it."""
    with suppress(Exception):
        if len(text := dump_exactly(value) or dumps(value)) < room:
            return text
    return ""


def _attributes(error: BaseException) -> str:
    """Those in slots too, such as an OSError's `filename`."""
    slots = {name: getattr(error, name, None) for name, _ in getmembers(type(error), ismemberdescriptor)}
    values = {**{name: value for name, value in slots.items() if value is not None}, **vars(error)}
    texts, room = {}, 4000
    for name in [name for name in values if isinstance(name, str) and not name.startswith("__")][:50]:
        texts[name] = _detail(values[name], room // 2)
        room -= len(texts[name])
    return dumps(texts) if texts else ""


def load_error(failure: Failure) -> Exception:
    """The exception as it was raised, with any secrets in it."""
    if not failure.unmasked:
        return _rebuild(failure)
    error = _rebuild(replace(failure, message=failure.unmasked))
    vars(error)[MASKED] = failure.unmasked, failure.message
    return error


def _rebuild(failure: Failure) -> Exception:
    """Rebuild an exception without importing anything, or calling anything but exception classes and enums."""
    kind = _class(failure.module, failure.type)
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        kind = create_exception_cls(failure.type, failure.module)
    args = (failure.message,)
    with suppress(Exception):
        args = tuple(loads(failure.args))

    def bare(kind: Any, args: tuple[Any, ...]) -> Any:
        error = kind.__new__(kind, *args)
        error.args = args
        return error

    def reworded(base: type) -> Any:
        names = {"__module__": failure.module, "__qualname__": failure.type, "__str__": lambda _: failure.message}
        return bare(type(kind.__name__, (base,), names), args)

    ways: tuple[Callable[[], Any], ...] = (
        lambda: kind(*args),
        lambda: bare(kind, args),  # Its constructor takes other arguments than it keeps.
        lambda: bare(kind, (failure.message,)),
        lambda: reworded(kind),  # Its text is made from an attribute that could not be stored.
    )
    for way in ways:
        with suppress(Exception):
            if printable(str(error := _with_attributes(way(), failure)), 2000) == failure.message:
                return error
    # A class that is written in C or Rust may allow none of that, as pydantic's ValidationError does not.
    base = next((base for base in (ValueError, TypeError, LookupError, OSError) if issubclass(kind, base)), Exception)
    return _with_attributes(reworded(base), failure)


def _with_attributes(error: Exception, failure: Failure) -> Exception:
    """One that could not be stored is None, unless the constructor has given it a value."""
    for name, text in loads(failure.attributes or "{}").items():
        with suppress(Exception):
            object.__setattr__(error, name, loads(text) if text else getattr(error, name, None))
    return error
