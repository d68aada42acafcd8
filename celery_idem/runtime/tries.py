"""What one decision learns from its failed tries, for the next."""

from collections.abc import Iterable, Mapping, Sequence

from celery.exceptions import NotRegistered, SoftTimeLimitExceeded
from msgspec.structs import replace

from ..errors import StoreRefused
from ..machine.transaction import MissingPart, Snapshot, Transaction, World
from ..machine.upkeep import Stuck
from ..model import codec
from ..model.masking import Secrets
from ..model.retry import jitter
from ..model.rows import Row
from ..model.runs import Flow, Record, Run
from ..model.specs import Failure
from .background import log

REREADS = 2  # Reads are not one snapshot, so the first errors may only be a race.
PROMPT = 3  # Tries that follow a conflict without a pause.


class Tries:
    def __init__(self, world: World, cached: Iterable[Record]) -> None:
        self.stuck: dict[str, Failure | None] = {}
        self._world, self._snapshot = world, Snapshot(cached)
        self._count = self._errors = 0

    def begin(self, now: int) -> Transaction:
        self._count += 1
        return Transaction(self._world, now, self._snapshot, guessing=self._count == 1)

    def raised(self, error: Stuck | MissingPart) -> None:
        """Read everything afresh. If that does not help, go on without the record that is stuck, or give up."""
        if isinstance(error.__cause__, SoftTimeLimitExceeded):
            raise error.__cause__ from None
        self._errors += 1
        if self._errors <= REREADS:
            self._snapshot = Snapshot()
        elif isinstance(error, Stuck):
            self.stuck[error.record.id] = _reason(error)
        else:
            raise error

    def refused(self, written: Sequence[Record], error: StoreRefused) -> None:
        """Go on without advancing a flow, since that may be what the store refuses. Otherwise name the tasks."""
        for record in written:
            if isinstance(record, Flow) and record.version and record.id not in self.stuck:
                self.stuck[record.id] = Failure.of(StoreRefused, f"{record} cannot go on. {error}")
                return
        tasks = sorted({record.task for record in written if isinstance(record, Run)})
        raise StoreRefused(f"{', '.join(tasks) or 'A change'} cannot be stored. {error}") from error

    def conflicted(self, rows: Mapping[str, Row | None], refusal: str) -> float:
        """Returns the seconds to pause for. Rows are not kept through a pause, as they would be stale again."""
        if refusal:
            self._snapshot.refusals.add(refusal)
        for id, row in rows.items():
            self.stuck.pop(id, None)
            (self._snapshot.learn if self._count <= PROMPT else self._snapshot.forget)(id, row)
        return 0 if self._count <= PROMPT else jitter(0, min(self._count, 50) / 2000)


def _reason(stuck: Stuck) -> Failure | None:
    cause = stuck.__cause__
    assert cause
    if isinstance(cause, NotRegistered):
        log.warning("%s waits for a worker that knows its next task: %r", stuck.record, cause)
        return None
    if not isinstance(stuck.record, Run):  # It has no history in which this would show.
        log.error("Cannot advance %s, and will try again: %r", stuck.record, cause)
    return Secrets().failure(replace(codec.dump_error(cause), args=""))
