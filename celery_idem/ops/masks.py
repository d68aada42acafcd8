"""Writes a job's arguments, result and errors for people to read: without secrets, and only if they may see them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice, zip_longest
from typing import Any

from ..errors import StoreUnavailable
from ..model import codec
from ..model.codec import is_reference
from ..model.masking import CONTAINERS, DEEPEST, MASK, Secrets, is_id, is_pair, looks_secret
from ..model.rows import Phase
from ..model.runs import Batch, Group, Run, Task
from ..model.specs import Failure, JobSpec
from ..runtime.engine import Engine

HIDDEN = "(hidden)"
LONGEST = 10_000  # Characters shown of one value.
_sees_data = ContextVar("sees_data", default=False)  # Off until someone has checked, so a new page cannot leak.


@contextmanager
def showing_data(allowed: bool = True) -> Iterator[None]:
    """Without this, reports have only the classes of errors, and the arguments that are ids."""
    reset = _sees_data.set(allowed)
    try:
        yield
    finally:
        _sees_data.reset(reset)


class Masks(Secrets):
    """All text of a job's own reaches a report through here."""

    def __init__(self) -> None:
        super().__init__()
        self.visible: dict[str, Any] = {}  # The named arguments that `call` has shown as they are.

    def call(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        names: Sequence[str] = (),
        headers: str = "",
        secret_first: bool = False,
    ) -> str:
        """A call's arguments. The sender's `argsrepr` and `kwargsrepr` stand in for what they cover."""
        self.add_call(names, args, kwargs, headers, secret_first)
        parts, stand_ins = [], codec.loads(headers or "{}")
        for header, pairs in (("argsrepr", zip_longest(names[: len(args)], args)), ("kwargsrepr", kwargs.items())):
            if stand_ins.get(header) is not None:
                parts.append(self.text(str(stand_ins[header])))
                continue
            for number, (name, value) in enumerate(pairs):
                secret = secret_first and header == "argsrepr" and not number
                parts.append(f"{name}=" * bool(name) + self._argument(name, value, secret))
        return codec.printable(", ".join(parts), LONGEST)

    def _argument(self, name: str | None, value: Any, secret: bool) -> str:
        if not (_sees_data.get() or (is_id(name) and not isinstance(value, CONTAINERS))):
            return HIDDEN
        text = self.mask(self._named(name, value, 0, secret), LONGEST)
        if name and MASK not in text:
            self.visible[name] = value
        return text

    def value(self, value: Any, secret: bool = False) -> str:
        """Of a `secret` value, only the shape and the ids show."""
        return self.text(self._write(value, 0, secret))

    def text(self, text: str) -> str:
        return self.mask(text, LONGEST) if _sees_data.get() or not text else HIDDEN

    def error(self, error: Failure | None) -> str:
        if not error:
            return ""
        return f"{error.type}: {self.text(error.message)}" if _sees_data.get() else error.type

    def traceback(self, text: str) -> str:
        return self.text(text) if _sees_data.get() else ""

    def _named(self, name: Any, value: Any, depth: int, secret: bool) -> str:
        if looks_secret(name):
            self.add(value)
            return MASK
        return self._write(value, depth, secret and not (depth and is_id(name)))

    def _write(self, value: Any, depth: int, secret: bool) -> str:
        if not isinstance(value, CONTAINERS):
            return MASK if secret and not isinstance(value, bool | None) else repr(value)
        if depth > DEEPEST:
            return "..."
        if isinstance(value, dict):
            return "{" + ", ".join(f"{k!r}: {self._named(k, v, depth + 1, secret)}" for k, v in value.items()) + "}"
        if is_pair(value) and not secret:
            name, item = value
            return f"[{name!r}, {self._named(name, item, depth + 1, secret)}]"
        items = [self._write(item, depth + 1, secret) for item in islice(value, LONGEST)]
        return "[" + ", ".join(items) + ", ..." * (len(value) > LONGEST) + "]"


class Shown:
    """One run's values as text. A `brief` one does not read large arguments."""

    def __init__(self, engine: Engine, record: Run, brief: bool = True) -> None:
        self._engine, self._record, self.masks, self.call = engine, record, Masks(), ""
        if not (isinstance(record, Task) and record.args):
            return
        if brief and (is_reference(record.args) or is_reference(record.given)):
            self.call = "(large)"
        else:
            self.call = self._safely(
                lambda: self.masks.call(*engine.call_of(record), record.names, record.headers, record.takes_secret)
            )

    def _safely(self, write: Callable[[], str]) -> str:
        try:
            return write()
        except StoreUnavailable:
            raise
        except Exception as error:  # The page of a damaged job is the one that is needed most.
            return f"(cannot be read: {self.masks.text(codec.describe(error))})"

    @property
    def result(self) -> str:
        record = self._record
        if record.phase is not Phase.SUCCEEDED:
            return ""
        if isinstance(record, Group) and not isinstance(record, Batch):
            return "(the list of a group's results; see its members)"
        return self._safely(lambda: self.masks.value(self._engine.decode(record.result), codec.SECRET in record.result))

    @property
    def error(self) -> str:
        return self.masks.error(self._record.error)


def planned_call(engine: Engine, step: JobSpec) -> str:
    """The arguments of a step that has not been sent, without any result that it is yet to be given."""
    return Shown(engine, Task(args=step.args, names=step.names[step.partial :], headers=step.headers)).call
