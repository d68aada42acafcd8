"""How many messages a lane gets."""

import gc
import threading

import pytest
from celery import Celery

from celery_idem.model.rows import SECOND
from celery_idem.runtime.engine import Engine
from celery_idem.runtime.waker import CAP, wanted
from celery_idem.stores import Wakeups

from ..support import ledger
from ..support.faults import intercepted
from ..support.ledger import until
from ..support.tasks import echo

NOW, SHORT, SLOW = 1000 * SECOND, SECOND // 5000, SECOND


def wakeups(**fields):
    return Wakeups("index", "pause", **{"touched": NOW, "oldest": NOW, **fields})


def settled(lane):
    """The messages that pile up while no worker takes any."""
    while more := wanted(lane, NOW, 30):
        lane.sent += more
    return lane.sent


@pytest.mark.parametrize(
    ("ready", "pace", "messages"),
    [(0, 0, 0), (3, 0, 3), (10**6, 0, CAP), (100, SHORT, 1), (10**6, SHORT, CAP), (5, SLOW, 5), (10**6, SLOW, CAP)],
)
def test_short_jobs_share_messages_and_slow_ones_get_one_each_up_to_the_cap(ready, pace, messages):
    assert settled(wakeups(ready=ready, pace=pace)) == messages


@pytest.mark.parametrize(
    ("waited", "silent", "probes"), [(0.5, 0.5, 0), (1.1, 1.1, 1), (20, 9, 0), (20, 11, 1), (900, 29, 0), (900, 31, 1)]
)
def test_messages_that_may_be_lost_are_followed_by_another_ever_more_rarely(waited, silent, probes):
    lane = wakeups(ready=1, sent=1, oldest=NOW - int(waited * SECOND), touched=NOW - int(silent * SECOND))
    assert wanted(lane, NOW, 30) == probes


def test_a_thousand_waiting_jobs_put_few_messages_on_the_queue_and_all_run(site):
    assert echo.delay_many((number,) for number in range(1000)) == 1000
    site.engine.waker.flush()
    assert 1 <= site.app.control.purge() <= CAP
    site.worker()
    until(lambda: len(set(ledger.values("echo"))) == 1000, 60)


def test_a_short_lane_is_woken_while_its_job_is_still_being_stored(site):
    engine, queued = site.engine, []
    engine.waker.poke(engine.configs[echo.name].lane((), {}, {}), pace=SHORT)
    engine.waker.flush()
    engine.waker._last_round = 0

    def slowly(real, change):
        queued.append(until(site.app.control.purge))
        return real(change)

    with intercepted(engine.store, "commit", slowly):
        echo.delay(1)
    assert queued == [1]


@pytest.mark.stores("redis")
def test_the_threads_of_an_app_end_when_it_is_dropped(site):
    before = set(threading.enumerate())
    app = Celery(set_as_current=False, fixups=[], changes=site.conf)
    Engine.of(app).waker.nudge()
    Engine.of(app).leases.start()
    started = [thread for thread in threading.enumerate() if thread not in before]
    assert sorted(thread.name for thread in started) == ["Leases", "Waker"]
    del app

    def ended():
        gc.collect()
        return not any(thread.is_alive() for thread in started)

    until(ended)


@pytest.mark.stores("postgres")
def test_the_brokers_transport_is_not_imported_in_a_thread_that_a_fork_would_cut_off(site):
    sender = site.python("""
import sys, threading
from tests.support.tasks import echo, ledger

class Spy:
    def find_spec(name, *_):
        if name.startswith("kombu.transport."):
            ledger.write("imported in", threading.current_thread().name)

sys.meta_path.insert(0, Spy)
echo.delay(1)
ledger.until(lambda: ledger.values("imported in"))
""")
    assert sender.wait(90) == 0
    assert set(ledger.values("imported in")) == {"MainThread"}
