"""What waits in the outbox for its transaction to commit, and how it is delivered."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf

import msgspec
from celery.exceptions import SoftTimeLimitExceeded

from ..errors import ConfigError, DamagedRecord, IdemError, InProgress, StoreBusy, StoreRefused, StoreUnavailable
from ..machine import actions, batch, submit
from ..machine.actions import Action
from ..machine.batch import Feed
from ..machine.transaction import Transaction
from ..model import codec
from ..model.keys import as_id, digest
from ..model.specs import Failure, JobSpec, Kind
from ..model.stored import FORMAT, Stored, decode_marked, decoder, encode
from ..stores import OUTBOX
from .background import log
from .current import running
from .eager import run_here
from .engine import Engine, joined


class Entry(Stored):
    """What waits in the outbox. Delivering one twice changes nothing."""

    specs: tuple[JobSpec, ...] = ()
    feed: Feed | None = None
    actions: tuple[Action, ...] = ()

    @property
    def keys(self) -> list[str]:
        """Entries that share one of these are delivered in order."""
        if self.feed:
            return [self.feed.block.key if self.feed.block else self.feed.batch]
        return [spec.key for spec in self.specs] + [action.key for action in self.actions]


def defer(engine: Engine, entry: Entry) -> Callable[[], bool]:
    if entry.feed and (run := running.get()):
        run.opened_batch = True  # A member's additions have to reach the batch before its own end does.
    return engine.transactions.defer(FORMAT + encode(entry), awaited=bool(entry.feed), specs=entry.specs)


def undelivered(engine: Engine) -> list[Entry]:
    """What the caller's open transaction has put into the outbox so far."""
    return list(map(_read, engine.transactions.deferred()))


def has_action(engine: Engine, key: str) -> bool:
    return any(action.key == key for entry in undelivered(engine) for action in entry.actions)


class Delivery:
    """One pass over entries of the outbox. One that has to wait holds up only those for the same jobs."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._held_up: set[str] = set()
        self.deadline = inf
        self.sent: list[str] = []  # Job ids.
        self.left: list[int] = []  # Entry ids.

    def deliver(self, id: int, text: str) -> bool:
        """Submit an entry. Returns whether it may be deleted."""
        entry = _read(text)
        try:
            if self._held_up.isdisjoint(entry.keys):
                self._submit(entry, text)
                return True
        except (StoreBusy, InProgress):
            pass  # A transaction has its key, or another producer its batch.
        except (StoreUnavailable, SoftTimeLimitExceeded):
            raise
        except Exception:
            log.exception("Entry %s of the outbox cannot be delivered, and stays there", id)
        self._held_up.update(entry.keys)
        self.left.append(id)
        return False

    def deliver_at_once(self, name: str, specs: tuple[JobSpec, ...]) -> bool:
        """Submit an entry's calls and delete it, in one commit. False if it is left to `deliver`."""

        def decide(tx: Transaction) -> list[str]:
            if OUTBOX in tx.refusals:  # A savepoint has rolled it back, or a worker has delivered it.
                return []
            tx.delivers = name
            return _apply(tx, Entry(specs=specs))

        try:
            self.sent += (ids := self._engine.transact(decide, wait=False).value)
        except IdemError as error:
            if isinstance(error, StoreUnavailable) and not isinstance(error, StoreBusy):
                raise
            return False
        run_here(ids)
        return True

    def _submit(self, entry: Entry, text: str) -> None:
        try:
            # An atomic job waits, as it would lose an attempt. Anyone else leaves the entry to a worker.
            ids = self._engine.transact(partial(_apply, entry=entry), wait=bool(joined.get())).value
        except (StoreUnavailable, ConfigError):
            raise
        except IdemError as error:
            if isinstance(error, InProgress) and entry.feed:
                raise
            if isinstance(error, StoreRefused) and entry.specs:
                self._submit_apart(entry.specs)
                return
            # The sender cannot be told any more. The failed job holds the entry's members, or else its text.
            entry = _refused(text, error, entry.feed.adds if entry.feed else ())
            ids = self._engine.transact(partial(_apply, entry=entry), wait=False).value
        self.sent += ids
        run_here(ids)

    def _submit_apart(self, specs: Sequence[JobSpec]) -> None:
        """One call that the store refuses becomes a failed job, and takes none of the others with it."""
        for spec in specs:
            try:
                done = self._engine.transact(partial(_apply, entry=Entry(specs=(spec,))), wait=False)
            except StoreRefused as error:
                entry = Entry(specs=(_without_values(spec, error),))
                done = self._engine.transact(partial(_apply, entry=entry), wait=False)
            self.sent += done.value
            run_here(done.value)


def _without_values(spec: JobSpec, refusal: StoreRefused) -> JobSpec:
    """A job that fails at once in place of this one. Its key is its own, so the call can be sent again."""
    lane = spec.steps[0].lane if spec.kind is Kind.RELAY else spec.lane
    key, error = digest("refused", spec.id, spec.key), Failure.of(StoreRefused, str(refusal))
    return JobSpec(id=spec.id, key=key, lane=lane, args=codec.unavailable(refusal), parent=spec.parent, error=error)


def _read(text: str) -> Entry:
    try:
        return decode_marked(text, _decode)
    except (msgspec.DecodeError, RecursionError) as error:
        return _refused(text, DamagedRecord(f"An entry of the outbox cannot be read: {error}"), ())


def _refused(text: str, error: IdemError, members: tuple[JobSpec, ...]) -> Entry:
    key = digest("refused", text)
    spec = JobSpec(id=as_id(key), key=key, lane=Kind.GROUP.lane, kind=Kind.GROUP, steps=members)
    spec.error, spec.given = Failure.of(type(error), str(error)), "" if members else encode(text)
    return Entry(specs=(spec,))


def _apply(tx: Transaction, entry: Entry) -> list[str]:
    submit.prefetch(tx, entry.specs)
    if entry.feed:
        batch.feed(tx, entry.feed)
    for action in entry.actions:
        actions.deliver(tx, action)
    return [submit.deliver(tx, spec) for spec in entry.specs]


_decode: Callable[[str], Entry] = decoder(Entry)
