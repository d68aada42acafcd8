"""The order of a migration: fence, copy, mark, delete. Each step can be made again, so it may stop anywhere."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...errors import InProgress
from ...model.keys import digest
from ...model.rows import SECOND
from ...runtime.engine import Engine
from ...stores.format1 import OldStore, Stage
from . import format1, specs
from .reader import Reader, run_id
from .records import Converter, is_job
from .writer import Writer

TURN = digest("turn")
SILENCE = 3  # Seconds without a sweep that show that no worker is left. They swept twice a second.
Progress = Callable[[str, int, int], None]  # What is being done, and how much of how many.


class Report(NamedTuple):
    records: int
    outbox_entries: int


def migrate(engine: Engine, progress: Progress = lambda *_: None) -> Report:
    old, outboxes = engine.store.format1(), engine.transactions.old_outboxes()
    if old.stage() is Stage.OPEN:
        _refuse_if_in_use(engine, old, progress)
        old.fence()
    for outbox in outboxes:
        outbox.fence()
    writer = Writer(engine.world, engine.clock.now())
    fenced = old.stage() is Stage.FENCED
    reader = Reader(old if fenced else None)
    records = _copy(engine, old, reader, writer, progress) if fenced else 0
    entries = sum(outbox.move(partial(specs.entry, reader)) for outbox in outboxes)
    old.finish()
    writer.close()
    progress("Deleting format 1", records, records)
    old.clear()
    return Report(records, entries)


def _refuse_if_in_use(engine: Engine, old: OldStore, progress: Progress) -> None:
    """A recent sweep, or a lease that has not run out, may be all that is left of a process. Only a new one tells."""
    swept, *leases = old.pulse(TURN)
    began = engine.clock.now()
    # A batch that is filled from the outbox has a lease of an hour, which nobody renews.
    until = min(max(swept + SILENCE * SECOND, *leases, 0), began + round(max(engine.settings.lease, SILENCE) * SECOND))
    while (now := engine.clock.now()) < until:
        progress("Making sure that the old release has stopped", (now - began) // SECOND, (until - began) // SECOND + 1)
        time.sleep(0.1)
        latest, *renewed = old.pulse(TURN)
        if latest != swept or not set(renewed) <= set(leases):
            sign = (
                "A worker of the old release is still running"
                if latest != swept
                else "The old release is running a job"
            )
            raise InProgress(f"{sign}. Stop all its processes, and run this command again. Nothing was changed.")


def _copy(engine: Engine, old: OldStore, reader: Reader, writer: Writer, progress: Progress) -> int:
    store, converter, done, total = engine.store, Converter(reader, writer), 0, old.count()
    in_use = len(store.indexes()) > 1  # The new release may have begun on tables that were still empty.
    for rows in filter(None, old.pages()):
        records = list(map(format1.load, rows))
        copied = store.read([run_id(row.id) for row in rows])
        held = {row.key for row in store.holders([row.id for row in rows])} if in_use else set()
        reader.load(waiter.flow for record in records for waiter in record.waiters[:1])
        for record in records:
            if not is_job(record):
                converter.housekeeping(record)
            elif run_id(record.id) not in copied and not (record.id in held and _is_merged(record)):
                converter.job(record, gets_key=record.id not in held)
            if writer.tx.full:
                writer.flush()
        writer.flush()
        done += len(rows)
        progress("Converting", done, max(done, total))
    return done


def _is_merged(record: format1.Record) -> bool:
    """The new release has a run for this key, and no flow needs one of its own."""
    return record.kind == "task" and not record.waiters
