"""Turns arguments, results and exceptions into stored text, and back."""

import json
import sys
import traceback
from base64 import b64decode, b64encode
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded
from celery.utils.serialization import create_exception_cls
from kombu import serialization
from kombu.exceptions import ContentDisallowed, DecodeError
from kombu.utils.json import JSONEncoder, object_hook

from ..errors import BadArguments, ConfigError, DamagedRecord, ResultUnavailable
from .specs import Failure

LARGEST = 16 * 2**20
# Stored text is kombu's JSON, unless it starts with one of these marks.
OTHER_FORMAT = "!"
UNAVAILABLE = "?"
REFERENCE = "@"  # Followed by "owner/part/size": the text is in that part.
SIGNED = f"{OTHER_FORMAT}application/data "  # By Celery's `auth` serializer.
CUT = " [...] "  # What `printable` leaves of a middle.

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
    if text.startswith(UNAVAILABLE):
        raise ResultUnavailable(text[1:])
    try:
        if not text.startswith(OTHER_FORMAT):
            return _decode(text)
        content_type, encoding, packed = text[1:].split(" ")
        accepted = serialization.prepare_accept_content(accept)
        return serialization.loads(b64decode(packed), content_type, encoding, accept=accepted)
    except ContentDisallowed as error:
        raise ConfigError(f"{describe(error)}, as Celery's accept_content does not list it") from error
    except (ValueError, TypeError, ArithmeticError, RecursionError, DecodeError) as error:
        raise DamagedRecord(f"A stored value cannot be read: {describe(error)}") from error


def dump_result(value: Any, serializer: str, name: str) -> str:
    """Like `dumps`, but a value that cannot be stored becomes a note of the cause: the job still succeeded."""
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
    if any(text[0] == OTHER_FORMAT for text in results):
        return dump_result([loads(text, accept) for text in results], serializer, "a group")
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
    args = trace = ""
    with suppress(Exception):
        args = dumps(error.args)
    if frames := error.__traceback__:
        # The frames that called the body are the same for every job.
        while frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith("celery_idem."):
            frames = frames.tb_next
        try:
            trace = printable("".join(traceback.format_exception(type(error), error, frames)), 8000)
        except Exception as second:
            trace = f"The traceback cannot be printed: {describe(second)}"
    name, module = (printable(str(text), 200) for text in (type(error).__qualname__, type(error).__module__))
    return Failure(name, module, describe(error), args if len(args) < 2000 else "", trace)


def load_error(failure: Failure) -> Exception:
    """Rebuild an exception without importing anything or calling anything but an exception class."""
    kind: Any = sys.modules.get(failure.module)
    for name in failure.type.split("."):
        kind = getattr(kind, name, None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        with suppress(Exception):
            error = kind(*loads(failure.args))
            if printable(str(error), 2000) == failure.message:
                return error
        with suppress(Exception):  # Its constructor takes other arguments than it keeps.
            error = kind.__new__(kind)
            error.args = (failure.message,)
            str(error)
            return error
    stand_in: Exception = create_exception_cls(failure.type, failure.module)(failure.message)
    return stand_in
