"""No fork or soft time limit leaves one of the library's locks taken."""

import pytest

from ..support import ledger

pytestmark = pytest.mark.stores("memory", "redis", "postgres")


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
