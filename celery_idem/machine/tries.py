"""What one decision learns from its failed tries, for the next."""

from collections.abc import Iterable, Mapping

from celery.exceptions import NotRegistered, SoftTimeLimitExceeded
from msgspec.structs import replace

from ..model import codec
from ..model.record import Failure, Record
from ..model.retry import jitter
from ..runtime.background import log
from ..stores import Row
from .txn import Moved, Txn, World
from .upkeep import Stuck

REREADS = 2  # Reads are not one snapshot, so the first errors may only be a race.
PROMPT = 3  # Tries that follow a conflict without a pause.


class Tries:
    def __init__(self, world: World, cached: Iterable[Record]) -> None:
        self.stuck: dict[str, Failure | None] = {}
        self._world = world
        self._known: dict[str, Record | None] = {record.id: record for record in cached}
        self._unsure = set(self._known)
        self._count = self._errors = 0

    def begin(self, now: int) -> Txn:
        self._count += 1
        return Txn(self._world, now, self._known, self._unsure, guessing=self._count == 1)

    def raised(self, error: Stuck | Moved) -> None:
        """Read everything afresh. If that does not help, go on without the flow that is stuck, or give up."""
        if isinstance(error.__cause__, SoftTimeLimitExceeded):
            raise error.__cause__ from None
        self._errors += 1
        if self._errors <= REREADS:
            self._known, self._unsure = {}, set()
        elif isinstance(error, Stuck):
            self.stuck[error.flow.id] = _reason(error)
        else:
            raise error

    def conflicted(self, rows: Mapping[str, Row | None]) -> float:
        """Returns the seconds to pause for. Rows are not kept through a pause, as they would be stale again."""
        for id, row in rows.items():
            self._unsure.discard(id)
            self.stuck.pop(id, None)
            if self._count <= PROMPT:
                self._known[id] = Record.load(row) if row else None
            else:
                self._known.pop(id, None)
        return 0 if self._count <= PROMPT else jitter(0, min(self._count, 50) / 2000)


def _reason(stuck: Stuck) -> Failure | None:
    cause = stuck.__cause__
    assert cause
    if isinstance(cause, NotRegistered):
        log.warning("%s waits for a worker that knows its next task: %r", stuck.flow, cause)
        return None
    return replace(codec.dump_error(cause), args="")
