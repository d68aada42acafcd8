"""Writes a job's arguments, result and errors for people to read, with its secrets masked."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import islice, zip_longest
from typing import Any

from ..errors import StoreUnavailable
from ..machine.transaction import list_parts
from ..model import codec
from ..model.codec import is_reference
from ..model.interests import load_member
from ..model.rows import FAILURE, SUCCESS, Phase
from ..model.runs import Group, Run, Task
from ..model.specs import Kind
from ..model.workflows import Workflow
from ..runtime.engine import Engine

MASK = "********"
LONGEST = 10_000  # Characters shown of one value.
LATEST = 50  # The calls of a workflow whose secrets are looked for in its outcome.
DEEPEST = 20
SHORTEST = 4  # A shorter secret is not looked for in other text, where it would match by chance.
_SECRET = re.compile(
    r"passw|passphrase|passcode|secret|token|credential|cookie|signature|authoriz|(api|access|private)_?key"
    r"|card_?(number|no)|session_?id|(^|_)(key|pass|pwd|auth|pin|otp|cvv|cvc|ssn|iban|jwt|dsn)(s?$|_)"
)
_ID = re.compile(r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b")
_IN_TEXT = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]+)(?:=|\\?["']: ?)(?=(?P<value>"[^"\n]{0,999}"|'[^'\n]{0,999}'|[^\s&,;)}]{1,999}))"""
    r"|(?:://[^\s/:@]*:(?=[^\s/@]+@)|\bBearer )(?=(?P<bare>[^\s@'\"]+))"
)


@lru_cache(4096)
def looks_secret(name: str) -> bool:
    return bool(_SECRET.search(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()))


def _without_start(text: str, secrets: Iterable[str]) -> str:
    """Mask the first part of a secret, if the text ends with one."""
    sizes = (
        n for secret in secrets for n in range(SHORTEST, min(len(secret), len(text)) + 1) if text.endswith(secret[:n])
    )
    return text[:-size] + MASK if (size := max(sizes, default=0)) else text


class Masks:
    """Remembers the values that it has masked, since errors and results tend to repeat them."""

    def __init__(self) -> None:
        self._secrets: set[str] = set()

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str], headers: Any) -> str:
        """A call's arguments. The sender's `argsrepr` and `kwargsrepr` stand in for what they cover."""
        parts = []
        for header, pairs in (("argsrepr", zip_longest(names[: len(args)], args)), ("kwargsrepr", kwargs.items())):
            if headers.get(header) is not None:
                parts.append(str(headers[header]))
                withheld = Masks()
                withheld._hide([value for _, value in pairs], 0)
                self._secrets.update(secret for secret in withheld._secrets if secret not in parts[-1])
            else:
                parts += [f"{name}=" * bool(name) + self._named(name, value, 0) for name, value in pairs]
        return self.text(", ".join(parts))

    def value(self, value: Any) -> str:
        return self.text(self._write(value, 0))

    def text(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, MASK)
        head, cut, tail = text.partition(codec.CUT)
        if cut:  # A long error was stored without its middle, which may have been that of a secret.
            head = _without_start(head, self._secrets)
            text = head + cut + _without_start(tail[::-1], (secret[::-1] for secret in self._secrets))[::-1]
        text, pieces, done = codec.printable(text, LONGEST), [], 0
        for match in _IN_TEXT.finditer(text):
            if match.end() >= done and (match["bare"] or looks_secret(match["name"])):
                pieces += [text[done : match.end()], MASK]
                done = match.end() + len(match["bare"] or match["value"])
        return "".join(pieces) + text[done:]

    def _named(self, name: Any, value: Any, depth: int) -> str:
        if isinstance(name, str) and looks_secret(name):
            self._hide(value, depth)
            return MASK
        return self._write(value, depth)

    def _write(self, value: Any, depth: int) -> str:
        if not isinstance(value, Mapping | list | tuple | set | frozenset):
            return repr(value)
        if depth > DEEPEST:
            return "..."
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{k!r}: {self._named(k, v, depth + 1)}" for k, v in value.items()) + "}"
        if isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[0], str):  # Such as a header.
            return f"[{value[0]!r}, {self._named(value[0], value[1], depth + 1)}]"
        items = [self._write(item, depth + 1) for item in islice(value, LONGEST)]
        return "[" + ", ".join(items) + ", ..." * (len(value) > LONGEST) + "]"

    def _hide(self, value: Any, depth: int) -> None:
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            for item in value.values() if isinstance(value, Mapping) else value:
                if depth <= DEEPEST:
                    self._hide(item, depth + 1)
        elif not isinstance(value, bool | None):
            text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            if len(text) >= SHORTEST and len(self._secrets) < 1000:
                self._secrets |= {text, repr(text)[1:-1]}


class Shown:
    """One record's values as masked text. A `brief` one reads large arguments only to mask an error."""

    def __init__(self, engine: Engine, record: Run, brief: bool = True) -> None:
        self._engine, self._record, self.masks = engine, record, Masks()
        large = isinstance(record, Task) and (is_reference(record.args) or is_reference(record.given))
        self.call = "(large)" if brief and large and not record.error else self._call(record)

    def _safely(self, write: Callable[[], str]) -> str:
        try:
            return write()
        except StoreUnavailable:
            raise
        except Exception as error:  # The page of a damaged job is the one that is needed most.
            return f"(cannot be read: {self.masks.text(codec.describe(error))})"

    def _call(self, task: Run) -> str:
        if not (isinstance(task, Task) and task.args):
            return ""
        return self._safely(
            lambda: self.masks.call(*self._engine.call_of(task), task.names, codec.loads(task.headers or "{}"))
        )

    @cached_property
    def _source(self) -> Run:
        """The job whose outcome this is. A flow repeats a member's, and so takes over that member's secrets."""
        record = self._record
        if record.error and record.has_members:  # It may also quote a job that it names, such as an undo.
            for named in filter(None, map(self._engine.read, _ID.findall(record.error.message))):
                self._call(named)
                self._follow(named)
        return self._follow(record)

    def _follow(self, record: Run) -> Run:
        for _ in range(DEEPEST):
            if isinstance(record, Workflow):  # Its error or result may come from any step, and most likely a late one.
                tags = [FAILURE] if record.error else [SUCCESS]
                parts = list_parts(self._engine.store, record.id, tags, record.size - 1 - LATEST, LATEST)
                for step in filter(None, (self._engine.read(load_member(part.data).run) for part in parts)):
                    self._call(step)
                    self._follow(step)
                break
            if not record.has_members or (isinstance(record, Group) and not record.error):
                break
            tag, after = (FAILURE, -1) if record.error else (SUCCESS, record.counts.members - 2)
            parts = self._engine.store.tagged(record.id, tag, after, 1)
            if not parts or not (member := self._engine.read(load_member(parts[0].data).run)):
                break
            self._call(record := member)
        return record

    @property
    def result(self) -> str:
        if self._record.phase is not Phase.SUCCEEDED:
            return ""
        if self._source.kind is Kind.GROUP:
            return "(the list of a group's results; see its members)"
        return self._safely(lambda: self.masks.value(self._engine.decode(self._record.result)))

    @property
    def error(self) -> str:
        error = self._record.error
        return f"{error.type}: {self.masks.text(error.message)}" if error and self._source else ""
