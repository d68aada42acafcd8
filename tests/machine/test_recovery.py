"""What becomes of a job when the library's own step goes wrong: an advance that raises, or a reply that is lost."""

import gc
import weakref
from functools import partial

import pytest
from celery import signals

from celery_idem import StoreUnavailable, chain, step
from celery_idem.compat.internals import patched
from celery_idem.machine import attempts, upkeep
from celery_idem.model.rows import SECOND
from celery_idem.runtime.sweeper import TICK, Sweeper
from celery_idem.stores import Change, Part

from ..support import ledger
from ..support.faults import assert_consistent, assert_empties, intercepted
from ..support.ledger import set_flag
from ..support.shop import charge, effects, refund
from ..support.tasks import broken, callback, echo

pytestmark = pytest.mark.stores("memory", "redis", "postgres")


def out_of_memory(real, owner, names):
    """For `parts`: the fourth step of a long chain cannot be read while the flag is set."""
    if "steps3" in names and ledger.flag("no memory"):
        raise MemoryError
    return real(owner, names)


def long_order():
    steps = echo.si(0), echo.si(1), step(charge.si(1), undo=refund.si(1)), *map(echo.si, range(3, 60))
    return chain(*steps, on_failure=callback.s("alert"))


def wait_out(local, tries):
    for _ in range(tries):
        local.drain()
        local.advance(600)


def test_an_error_that_passes_only_delays_a_flow(site, local):
    set_flag("no memory")
    with intercepted(local.engine.store, "parts", out_of_memory):
        flow = long_order().delay()
        wait_out(local, 3)
        assert flow.state == "STARTED"
        set_flag("no memory", False)
        local.drain()
    assert (flow.result, effects(1), ledger.values("alert")) == (59, ["charge"], [])
    assert ledger.values("echo") == [0, 1, *range(3, 60)]
    assert_empties(site, local)


def test_an_error_that_lasts_fails_a_flow_with_its_undo_and_callback_and_it_can_be_retried(local):
    set_flag("no memory")
    with intercepted(local.engine.store, "parts", out_of_memory):
        flow = long_order().delay()
        wait_out(local, upkeep.TRIES)
    assert (flow.state, type(flow.result)) == ("FAILURE", MemoryError)
    assert (effects(1), len(ledger.values("alert"))) == (["charge", "refund"], 1)
    assert_consistent(local.engine.store)
    flow.retry()
    local.drain()
    assert (flow.result, effects(1)) == (59, ["charge", "refund", "charge"])


@pytest.mark.parametrize("data", ["", "{broken"])
def test_a_flow_with_a_damaged_step_is_undone_and_calls_on_failure(local, data):
    flow = long_order().delay()
    local.engine.store.commit(Change("v", parts=[Part(flow.id, "steps3", "", 0, data)]))
    local.drain()
    assert (flow.state, effects(1), len(ledger.values("alert"))) == ("FAILURE", ["charge", "refund"], 1)


def test_a_flow_whose_undo_is_damaged_too_fails_and_calls_on_failure(local):
    flow = long_order().delay()

    def damage_after_charge(real, owner, names):
        return {} if effects(1) and names[0].startswith("steps") else real(owner, names)

    with intercepted(local.engine.store, "parts", damage_after_charge):
        local.drain()
    assert (flow.state, effects(1), len(ledger.values("alert"))) == ("FAILURE", ["charge"], 1)


def test_a_success_whose_reply_is_lost_is_reported_as_a_success(local):
    lost, reported = [], []

    def lose_reply(real, change):
        reply = real(change)
        if ledger.values("echo") and not lost:
            lost.append(change)
            raise StoreUnavailable("The reply was lost")
        return reply

    def report(result, **_):
        reported.append(result)

    job = echo.delay(7)
    signals.task_success.connect(report)
    try:
        with intercepted(local.engine.store, "commit", lose_reply):
            local.drain()
    finally:
        signals.task_success.disconnect(report)
    assert (len(lost), job.result, ledger.values("echo"), reported) == (1, 7, [7], [7])


@pytest.mark.stores("memory")
def test_an_error_in_recording_a_success_is_not_taken_for_the_bodys(local, monkeypatch):
    job, finish, errors = echo.delay("once"), attempts.finish, [KeyError()]

    def spoilt(*args):
        if errors:
            raise errors.pop()
        return finish(*args)

    monkeypatch.setattr(attempts, "finish", spoilt)
    local.drain()
    assert (job.state, ledger.values("echo"), errors) == ("SUCCESS", ["once"], [])


@pytest.mark.stores("memory")
def test_celerys_report_of_a_failure_is_freed_without_a_collection(local):
    reports = []

    def note(einfo, **_):
        reports.append(weakref.ref(einfo))

    signals.task_failure.connect(note)
    broken.delay("x")
    gc.disable()
    try:
        local.drain()
        assert [report() for report in reports] == [None]
    finally:
        gc.enable()


@pytest.mark.stores("redis")
def test_a_new_child_does_not_inherit_a_lock_from_the_report_of_the_last(site):
    site.configure({"lease": 30})
    site.await_ready(
        site.python("""
import os, threading, time
from celery import signals
from celery_idem.runtime import forks
from celery_idem import idempotent_task, signals as idem
from tests.support import ledger

lock, taken, forks.LONGEST = threading.Lock(), threading.Event(), 60

@idempotent_task(name="dies once")
def dies_once():
    if ledger.note("ran") == 1:
        os.kill(os.getpid(), 9)
    ledger.write("locked", lock.locked())

@idem.job_recovered.connect
def slowly(**_):
    with lock:
        taken.set()
        time.sleep(0.5)

@signals.worker_before_create_process.connect
def at_the_worst_moment(**_):
    if ledger.read("ran"):
        taken.wait(30)

app.worker_main(["worker", "--concurrency=1", "--without-mingle", "--without-gossip"])
""")
    )
    site.app.send_task("dies once")
    assert ledger.until(lambda: ledger.values("locked"), 60) == [False]


@pytest.mark.stores("redis")
@pytest.mark.parametrize("beside", ["nothing", "a thread that hangs"])
def test_a_fork_finds_a_gap_in_the_work_of_a_busy_thread(site, beside):
    site.configure()
    site.python(f"""
import os, threading, time
from celery_idem.runtime import forks
from celery_idem.runtime.background import Background
from tests.support import ledger

lock = threading.Lock()

class Hangs(Background):
    def work(self):
        time.sleep(600)

class Busy(Background):
    def work(self):
        with lock:
            time.sleep(0.05)
        return 0

if {beside != "nothing"}:
    Hangs().start()
    time.sleep(forks.LONGEST + 0.5)
Busy().start()
ledger.until(lock.locked)
if not os.fork():
    ledger.write("locked", lock.locked())
    os._exit(0)
""")
    assert ledger.until(lambda: ledger.values("locked")) == [False]


@pytest.mark.stores("postgres", "sqlite")
def test_a_soft_time_limit_leaves_no_lock_taken_wherever_it_strikes(site):
    process = site.python("""
import faulthandler, itertools, sys, threading
from celery.exceptions import SoftTimeLimitExceeded
from celery_idem.runtime.engine import Engine

engine = Engine.of(app)

def strike(frame, event, _):
    # Python runs a signal's handler on entering a function, and after a call into C.
    if event in ("call", "c_return") and frame.f_code.co_filename == threading.__file__ and next(points) == point:
        raise SoftTimeLimitExceeded

faulthandler.dump_traceback_later(50, exit=True)
for point in range(100):
    engine.waker.start()
    points = itertools.count()
    try:
        sys.setprofile(strike)
        engine.store.time()
        engine.waker.nudge()
    except SoftTimeLimitExceeded:
        pass
    sys.setprofile(None)
other = threading.Thread(target=engine.store.time)
other.start()
other.join()
""")
    assert process.wait(120) == 0, process.output()


@pytest.mark.stores("redis")
def test_a_worker_that_missed_a_turn_comes_back_in_time_to_contend_for_the_next(local):
    first, second = Sweeper(local.engine), Sweeper(local.engine)
    first._outbox.stop()
    with patched(local.engine.clock, now=partial(int, local.engine.clock.now())):
        assert 0.9 * TICK <= first.work() <= 1.1 * TICK
        local.engine.clock.now = partial(int, local.engine.clock.now() + 0.5 * TICK * SECOND)
        assert 0.4 * TICK <= second.work() <= 0.6 * TICK
