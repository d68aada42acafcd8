"""Turns rows into records, and records into the data of rows."""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from ..errors import DamagedRecord
from .housekeeping import Alias, Excuse, Limiter, Notice, Pause, RevokedId, SweepTurn, Trash
from .limiters import LIMITERS, LimiterState
from .rows import ZERO, Index, Phase, Row
from .runs import Batch, BatchWait, Chain, Damaged, Group, Record, Relay, Replaced, Run, Task
from .specs import Failure
from .stored import FORMAT, decode_marked, decoder, encode
from .workflows import Channel, Publication, Workflow

_RUNS = Task | Replaced | Relay | Chain | Group | Batch | BatchWait | Workflow | Publication
_HOUSEKEEPING = Pause | Excuse | Alias | Notice | Trash | RevokedId | SweepTurn | Channel
_decode: Callable[[str], Record] = decoder(_RUNS | _HOUSEKEEPING)


def load(row: Row) -> Record:
    try:
        record = _limiter(row) if row.index == LIMITERS else decode_marked(row.data, _decode)
    except (msgspec.DecodeError, RecursionError) as error:
        record = Damaged(error=Failure.of(DamagedRecord, f"Job {row.id} cannot be read: {error}"), text=row.data)
    record.phase, record.lane, keep, _ = Index.parse(row.index)
    record.id, record.version, record.due, record.token = row.id, row.version, row.due, row.token
    record.counts = row.counts
    if isinstance(record, Batch):  # Its members add to it without writing its data.
        record.size = record.reached = row.counts.members
    if isinstance(record, Run):
        record.keep, record.started = keep, row.started
        if row.key:
            record.key, record.current = row.key, True
    return record


def _limiter(row: Row) -> Limiter:
    return Limiter(state=state) if (state := LimiterState.parse(row.data)) else Limiter(damaged=True)


def load_run(row: Row) -> Run:
    """For a row from an index of jobs."""
    run = load(row)
    assert isinstance(run, Run), row
    return run


def dump(record: Record) -> str:
    if isinstance(record, Damaged):
        return record.text or " "
    if isinstance(record, Limiter):
        return str(record.state)
    # A field that has its default is not written, so this leaves the columns out.
    data = replace(record, id="", lane="", phase=Phase.READY, due=0, token="", version="", counts=ZERO)
    if isinstance(data, Run):
        data.keep, data.started, data.current, data.key = 0, 0, False, "" if data.current else data.key
    return FORMAT + encode(data)
