"""One app's store, clock and threads, and the loop through which every change is committed."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from importlib import import_module
from typing import Any, Generic, TypeVar

from celery import Celery, current_app
from celery.exceptions import SoftTimeLimitExceeded
from msgspec import Struct

from .. import signals
from ..compat import internals
from ..conf import UNSET, Settings
from ..errors import ConfigError, StoreBusy, StoreRefused, StoreUnavailable
from ..machine import upkeep, values
from ..machine.transaction import MissingPart, Transaction, World
from ..model import codec
from ..model.codec import is_reference
from ..model.housekeeping import TURN, SweepTurn
from ..model.records import load, load_run
from ..model.retry import jitter
from ..model.rows import SECOND, WAITING, Counts, Index, Phase
from ..model.runs import Record, Run, Task
from ..stores import Reply, Store
from . import calls, closing
from .background import log
from .clock import Clock
from .guards import refuse_in_workflow, replaying
from .leases import Leases
from .scopes import Scopes
from .seats import Seats
from .skips import Skips
from .transactions import Transactions
from .tries import Tries
from .waker import Waker

T = TypeVar("T")

# While an `atomic` task records itself: the store, on the connection of its transaction.
joined: ContextVar[Store | None] = ContextVar("joined", default=None)
# While jobs run in the caller (eager mode): the ids of those that are left to run.
local_jobs: ContextVar[list[str] | None] = ContextVar("local_jobs", default=None)

_creating = threading.RLock()
_SIGNALS = {
    "merged": (signals.job_merged, logging.INFO, "%s already exists; the call was merged into it%s"),
    "retried": (signals.job_retried, logging.INFO, "%s will be retried after %s"),
    "failed": (signals.job_failed, logging.WARNING, "%s failed with %s"),
    "recovered": (signals.job_recovered, logging.WARNING, "%s was interrupted and will run again: %s"),
}


class Done(Struct, Generic[T]):
    """A committed decision."""

    value: T
    written: list[Record] = []
    claimed: Run | None = None
    unfinished: list[str] = []  # Flows and housekeeping that can go further at once.


class Engine:
    in_test = False

    def __init__(self, app: Celery, settings: Settings, store: Store | None = None, clock: Clock | None = None) -> None:
        self.app = app
        self.settings = settings
        self.transactions = _transactions(self)
        self.store = store or (self.transactions.open_store() if settings.store == "django" else open_redis(settings))
        self.clock = clock or Clock(self.store)
        self.leases = Leases(self.store, self.clock, settings.lease, self.ask_for_grace)
        self.waker = Waker(app, self.store, self.clock, settings.lease, partial(self.run_due, wait=False))
        self._skips = Skips(self._save_skips)
        self.scopes = scopes_for(settings)
        self.configs = calls.TaskConfigs(app, settings, self.scopes)
        # The test fixture replaces these two: how `Job.get` waits, and a moment at which to crash.
        self.sleep: Callable[[float], None] = self._wait
        self.before_record: Callable[[str], None] = lambda task: None
        self.world = World(self.store, settings, self.configs.bind, self._join_results)
        self._verified = False
        self._signed_only = list(app.conf.accept_content or ()) == ["auth"]  # As `app.setup_security()` demands.

    @staticmethod
    def of(app: Celery | None = None) -> "Engine":
        app = app or internals.default_app()
        state = vars(app)
        if "idem_engine" not in state:
            with _creating:
                if "idem_engine" not in state:
                    state["idem_engine"] = Engine(app, Settings.parse(app.conf.get("idem")))
        engine: Engine = state["idem_engine"]
        return engine

    def ask_for_grace(self) -> None:
        """Have no lease taken back until its holder has had a lease's time to renew it."""

        def decide(tx: Transaction) -> None:
            turn = tx.get(TURN, SweepTurn) or tx.create_own(SweepTurn, TURN, Phase.FLAG)
            turn.grace_until = self.leases.until()

        self.transact(decide, wait=False)

    def count_skip(self, job: Run) -> None:
        """A direct call has got this job's result without running it."""
        if job.has_members or joined.get():  # Its counts are its replacement's, or a transaction has locked it.
            return
        if self.in_test:  # Only this thread sees the test's database.
            self._save_skips({job.id: 1})
        else:
            self._skips.add(job.id)

    def _save_skips(self, counts: Mapping[str, int]) -> None:
        def decide(tx: Transaction) -> None:
            for id, count in counts.items():
                tx.add(id, Counts(succeeded=count))

        self.transact(decide, wait=False)

    def stop(self) -> None:
        """End its threads, and drop its idle connections."""
        for thread in (self.waker, self.leases, self._skips):
            thread.stop()
        self.store.close()

    @cached_property
    def seats(self) -> Seats:
        return Seats()

    def _wait(self, seconds: float) -> None:
        self.waker.hurry()
        time.sleep(seconds)

    def verify(self) -> None:
        self.store.verify()
        self._verified = True

    def indexes(self) -> dict[str, int]:
        """For reports, which must not show a store that they cannot read as an empty one."""
        if not self._verified:
            self.verify()
        return self.store.indexes()

    def decode(self, text: str, is_call: bool = False) -> Any:
        """The value behind stored text. A call has to be signed wherever Celery takes only signed messages."""
        if is_reference(text):
            text = self.transact(partial(values.read, text=text)).value
        if is_call and self._signed_only and not text.startswith((codec.SIGNED, codec.UNAVAILABLE)):
            raise ConfigError("This call is not signed, and accept_content is ['auth']. Set up security in its sender.")
        return codec.loads(text, codec.accepted_by(self.app) if text[0] == codec.OTHER_FORMAT else ())

    def call_of(self, task: Task) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self.decode(task.args, is_call=True)
        return [self.decode(task.given), *args] if task.given else args, kwargs

    def _join_results(self, results: Sequence[str]) -> str:
        return codec.join_results(results, self.app.conf.result_serializer, codec.accepted_by(self.app))

    def read(self, id: str) -> Run | None:
        row = (joined.get() or self.store).read([id]).get(id)
        return run if row and isinstance(run := load(row), Run) else None

    def transact(
        self,
        decide: Callable[[Transaction], T],
        cached: Iterable[Record] = (),
        *,
        last: Callable[[Transaction], None] | None = None,
        wait: bool = True,
        follow: bool = True,
    ) -> Done[T]:
        """Decide, commit, and decide again on what the store really holds until the commit goes through.

        `cached` records save a read, and may be out of date. `last` sees the flows advanced. Without `wait`, a
        lock raises StoreBusy. Without `follow`, the caller sees to the result's `unfinished`.
        """
        if replaying.get():
            refuse_in_workflow("reads or changes a job", "Use job.get(timeout=0), or remember(job.revoke).")
        if not self._verified:
            self.verify()
        inside = joined.get()
        tries = Tries(self.world._replace(store=inside) if inside else self.world, cached)
        deadline = time.monotonic() + self.settings.lease
        while True:
            tx = tries.begin(self.clock.now())
            try:
                value = decide(tx)
                upkeep.advance_notified(tx, tries.stuck)
                if last:
                    last(tx)
                if tx.misled:
                    continue
                written, reply = self._commit(tx)
            except (upkeep.Stuck, MissingPart) as error:
                tries.raised(error)
            except StoreRefused as error:
                tries.refused(tx.written(), error)
            except StoreBusy:
                if not wait or time.monotonic() > deadline:
                    raise
                time.sleep(jitter(0, 0.02))
            except StoreUnavailable:
                self.clock.doubt()
                raise
            else:
                if reply.conflicts is None:
                    return self._committed(tx, value, written, reply, follow)
                if pause := tries.conflicted(reply.conflicts, reply.refusal):
                    time.sleep(pause)

    def preview(self, decide: Callable[[Transaction], T]) -> T:
        """What a decision would come to now. Nothing is committed.

        A flow that cannot be advanced here, as when this process lacks its next task, is left as it is.
        """
        if not self._verified:
            self.verify()
        tries = Tries(self.world._replace(store=joined.get() or self.store), ())
        while True:
            tx = tries.begin(self.clock.now())
            tx.guessing = False
            try:
                value = decide(tx)
                upkeep.advance_notified(tx, tries.stuck)
                return value
            except upkeep.Stuck as error:
                tries.stuck[error.record.id] = None

    def _commit(self, tx: Transaction) -> tuple[list[Record], Reply]:
        """Returns the records as they are if the store has taken them, and its reply."""
        change, written = tx.change()
        if not change:
            return [], Reply()
        if tx.new_work and tx.guessing and len(written) <= 2 and not joined.get() and local_jobs.get() is None:
            # A message takes longer to reach an idle worker than a commit takes, so the two can overlap.
            for record in written:
                if record.phase is Phase.READY:
                    self.waker.expect(record.lane)
        reply = tx.world.store.commit(change)
        if reply.conflicts and any(row and row.version == change.version for row in reply.conflicts.values()):
            reply.conflicts = None  # It was sent twice, and conflicts with itself.
        for record in written:
            record.version = change.version
        return written, reply

    def _committed(self, tx: Transaction, value: T, written: list[Record], reply: Reply, follow: bool) -> Done[T]:
        done = Done(value, written, load_run(reply.claimed) if reply.claimed else None, list(reply.drained))
        for record in written:
            if record.due <= tx.now and record.phase in (Phase.PARKED, Phase.UPKEEP):
                done.unfinished.append(record.id)
        if joined.get():
            self.transactions.after_commit(partial(self._announce, tx, done, reply, True))
        else:
            self._announce(tx, done, reply, follow)
        return done

    def _announce(self, tx: Transaction, done: Done[T], reply: Reply, follow: bool) -> None:
        """What follows a commit. The sweeper makes up for all of it but the signals, should this process die."""
        for name, run, error in tx.signals:
            signal, level, message = _SIGNALS[name]
            log.log(level, message, run, error or "", extra={"job_id": run.id})
            if signal.receivers:
                details = {"error": codec.load_error(error)} if error else {}
                signal.send(sender=run.task, job_id=run.id, **details)
        if tx.unclosed:
            closing.close(self, tx.unclosed)
        local, lanes = local_jobs.get(), set()
        for record in done.written:
            if local is not None:
                if record.phase in WAITING:
                    local.append(record.id)
            elif record.phase is Phase.READY:
                lanes.add(record.lane)
            elif tx.now < record.due < tx.now + SECOND and record.phase is not Phase.RUNNING:
                self.waker.remind(record.id, (record.due - tx.now) / SECOND, record.phase)
        for lane in lanes:
            self.waker.poke(lane)
        if tx.limiters and local is None:
            self._wake_for_limiters(tx, reply)
        if follow and done.unfinished:
            try:
                self.run_due(done.unfinished)
            except SoftTimeLimitExceeded:
                raise
            except Exception as error:
                log.warning("Leaving a flow to the sweeper: %r", error)

    def _wake_for_limiters(self, tx: Transaction, reply: Reply) -> None:
        claimed = reply.claimed and reply.claimed.id
        for index in {index for id, index in reply.woken if id != claimed}:
            self.waker.poke(Index.parse(index).lane)
        for id, due in reply.reminders:
            if due < tx.now + 10 * SECOND:  # Beyond that, waiting for the sweeper's tick costs little of a rate.
                self.waker.remind(id, (due - self.clock.now()) / SECOND)

    def run_due(self, ids: Sequence[str], wait: bool = True) -> None:
        """Do what is due for these records, and all that follows from it."""
        queue = list(ids)
        while queue:
            queue += self.transact(partial(upkeep.run_due, id=queue.pop()), wait=wait, follow=False).unfinished

    def patiently(self, attempt: Callable[[], T]) -> T:
        """Keep trying through an outage. For work that has been done, and only needs recording."""
        pause = 0.05
        while True:
            try:
                return attempt()
            except (StoreUnavailable, SoftTimeLimitExceeded) as error:
                self.store.resends += 1
                log.warning("Waiting for the store: %s", error)
                time.sleep(pause)
                pause = min(pause * 2, 0.5)


def reload_settings() -> None:
    """Follow a test's change of settings. The test fixture has its own way to."""
    state = vars(current_app._get_current_object())
    if not (old := state.get("idem_engine")):
        return
    if reload := state.get("idem_reload"):
        reload()
    else:
        del state["idem_engine"]
        old.stop()
    old.transactions.close()


def open_redis(settings: Settings) -> Store:
    """It checks the URL now, and connects on first use."""
    try:
        from ..stores.redis import RedisStore
    except ModuleNotFoundError as error:
        raise ConfigError('A Redis store needs the package\'s extra: "celery-idem[redis]"') from error
    return RedisStore(settings.store, settings.prefix)


def scopes_for(settings: Settings) -> Scopes:
    django = sys.modules.get("django.conf")
    installed = django.settings.INSTALLED_APPS if django and django.settings.configured else ()
    if settings.scope == UNSET and any(name.partition(".")[0] == "django_tenants" for name in installed):
        schemas: Scopes = import_module("celery_idem.django.tenants").Schemas()
        return schemas
    return Scopes(settings.scope)


def _transactions(engine: Engine) -> Transactions:
    django = sys.modules.get("django.conf")
    if engine.settings.store == "django" or (django and django.settings.configured):
        aware: Transactions = import_module("celery_idem.django.transactions").DjangoTransactions(engine)
        return aware
    return Transactions()
