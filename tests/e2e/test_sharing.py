"""How jobs and plain tasks share real workers. Waits are counted in the tasks that start meanwhile, not in seconds."""

import threading
import time

import pytest
from celery import Celery, shared_task

from celery_idem import idempotent_task
from celery_idem.runtime.engine import Engine
from celery_idem.runtime.waker import CAP, place
from celery_idem.stores import Wakeups

from ..support import ledger
from ..support.ledger import until
from ..support.tasks import echo


@shared_task(ignore_result=True)
def plain(name, seconds):
    ledger.write("start", name)
    time.sleep(seconds)


@idempotent_task
def job(number, seconds):
    ledger.write("start", "job")
    time.sleep(seconds)


@idempotent_task
def other(number, seconds):
    ledger.write("start", "other")
    time.sleep(seconds)


@pytest.fixture(autouse=True)
def _tasks(site):
    site.configure({"lease": 30}, imports=[__name__])


def send(site, task, count, seconds):
    task.delay_many((number, seconds) for number in range(count))
    site.engine.waker.flush()


def send_plain(name, count, seconds):
    for _ in range(count):
        plain.delay(name, seconds)


def starts(name, count):
    """The order of all starts, once this many have had the name."""
    until(lambda: ledger.values("start").count(name) >= count, 90)
    return ledger.values("start")


def lane_of(site, task):
    return site.engine.configs[task.name].lane((), {}, {})


def wakeups(site, task):
    return site.engine.store.wakeups([Wakeups(*place(lane_of(site, task)))], 0)[0]


@pytest.mark.parametrize("slots", [1, 4])
def test_short_jobs_on_a_busy_queue_start_when_a_plain_task_in_their_place_would(site, slots):
    ahead = 20 * slots
    send_plain("ahead", ahead, 0.1)
    send(site, job, 150, 0.005)
    send_plain("behind", 5 * ahead, 0.1)
    site.worker(concurrency=slots)
    order = starts("job", 76)
    median = [place for place, name in enumerate(order) if name == "job"][75]
    assert order[:median].count("behind") <= ahead / 2


@pytest.mark.stores("redis")
def test_short_jobs_that_need_a_message_each_keep_up_on_a_busy_queue(site):
    send(site, job, 150, 0.005)
    send_plain("plain", 600, 0.1)
    site.worker("--max-tasks-per-child=10000", concurrency=4)
    assert starts("job", 150).count("plain") < 300


@pytest.mark.stores("redis")
@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_with_a_backlog_of_both_kinds_each_gets_half_of_the_slots(site, pool):
    send(site, job, 400, 0.1)
    send_plain("plain", 400, 0.1)
    site.worker(pool=pool, concurrency=4)
    order = starts("plain", 60)
    order = order[order.index("plain") :][20:]
    assert 0.35 < order.count("job") / len(order) < 0.65


@pytest.mark.stores("redis")
def test_a_lane_of_short_jobs_gets_its_share_beside_a_lane_of_slow_ones(site):
    send(site, other, 400, 0.3)
    site.worker(concurrency=2)
    starts("other", 3)
    send(site, job, 150, 0.002)
    assert starts("job", 150).count("other") < 40


@pytest.mark.stores("redis")
@pytest.mark.parametrize(("pool", "prefetch"), [("prefork", 1), ("gevent", 4), ("threads", 4), ("prefork", None)])
def test_a_plain_task_does_not_wait_for_a_backlog_of_jobs(site, pool, prefetch):
    site.configure(worker_prefetch_multiplier=prefetch or 1, worker_disable_prefetch=not prefetch)
    send(site, job, 1000, 0.05)
    site.worker(pool=pool, concurrency=2)
    before = len(starts("job", 20))
    send_plain("plain", 1, 0)
    assert starts("plain", 1).index("plain") - before <= 40  # A second's worth.


@pytest.mark.stores("redis")
@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_warm_shutdown_does_not_wait_for_a_backlog_of_jobs(site, pool):
    send(site, job, 2000, 0.05)
    worker = site.worker(pool=pool, concurrency=2)
    before = len(starts("job", 20))
    worker.terminate()
    assert worker.wait(60) == 0
    assert len(ledger.values("start")) - before < 200  # A slice may otherwise go on for 1,200 of them.


def test_racing_senders_keep_to_the_cap_together(site):
    apps = [Celery(set_as_current=False, fixups=[], changes=site.conf) for _ in range(12)]
    engines, lane, barrier = list(map(Engine.of, apps)), lane_of(site, job), threading.Barrier(len(apps))
    site.engine.waker.stop()
    job.delay_many((number, 1) for number in range(1200))

    def race(engine):
        engine.waker.publisher.publish = lambda *args: sent.append(args)
        engine.clock.now = lambda: now  # No time passes, so none is taken for lost.
        barrier.wait()
        for _ in range(5):
            engine.waker.poke(lane)
            engine.waker.flush()
        engine.waker.stop()
        engine.store.close()

    sent, now = [], site.engine.clock.now()
    threads = [threading.Thread(target=race, args=(engine,)) for engine in engines]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    until(lambda: sum(len(args[-1]) for args in sent) >= CAP)
    assert sorted(wake["number"] for args in sent for wake in args[-1]) == list(range(1, CAP + 1))


def test_a_few_wakeups_fill_hundreds_of_slots(site):
    send(site, job, 1200, 600)
    site.worker(pool="gevent", concurrency=300)
    assert len(starts("job", 300)) == 300
    known = wakeups(site, job)
    assert (known.coming <= CAP + 1, known.sent < 100) == (True, True), known


def test_wakeups_that_the_last_release_left_in_the_broker_do_no_harm(site):
    lane = lane_of(site, echo)
    old = [{"lane": lane, "number": 5000 + number, "pace": 1_000_000} for number in range(30)]
    site.engine.waker.publisher.publish(echo.name, "celery", {}, old)
    first = echo.delay(1)
    site.worker()
    assert (first.get(30), echo.delay(2).get(30), ledger.values("echo")) == (1, 2, [1, 2])
    assert 0 < wakeups(site, echo).sent < 30
