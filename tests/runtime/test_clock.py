"""Time goes on when the store's clock steps back."""

from time import monotonic

import pytest

from celery_idem import Limit, idempotent_task
from celery_idem.model.rows import SECOND
from celery_idem.runtime import clock
from celery_idem.runtime.sweeper import Sweeper

from ..support import ledger
from ..support.faults import intercepted
from ..support.ledger import until
from ..support.tasks import echo, flaky

WORKER = """
from celery_idem.runtime import clock
from celery_idem.runtime.engine import Engine
from tests.support import ledger

clock.FRESH, store = 0.05, Engine.of(app).store
store.time = lambda real=store.time: real() - ledger.flag("stepped") * 600 * 10**6
app.worker_main(["worker", "--concurrency=2", "--without-mingle", "--without-gossip"])
"""


@idempotent_task(limit=Limit(rate="4/s"))
def paced(number):
    ledger.note("paced", number)


def stepped_back(site, seconds):
    return intercepted(site.engine.store, "time", lambda real: real() - seconds * SECOND)


def test_countdowns_backoffs_and_rate_limits_go_on(site):
    site.configure({"lease": 10}, imports=[__name__])
    site.await_ready(site.python(WORKER))
    paced.delay_many((number,) for number in range(8))
    later = echo.apply_async([1], countdown=2)
    until(lambda: ledger.values("paced"))
    ledger.set_flag("stepped")
    site.configure()
    with stepped_back(site, 600):
        assert (flaky.delay("new", 2).get(30), later.get(30)) == ("new", 1)
    until(lambda: len(ledger.values("paced")) == 8)


@pytest.mark.stores("redis")
def test_time_returns_to_the_stores_once_that_has_caught_up(site, monkeypatch):
    engine, passed = site.engine, 0
    Sweeper(engine)._sweep()
    monkeypatch.setattr(clock, "monotonic", lambda: monotonic() + passed)
    monkeypatch.setattr(clock, "FRESH", 10**6)
    with intercepted(engine.store, "time", lambda real: real() + (passed - 600) * SECOND):
        engine.clock.doubt()
        for passed, ahead in (0, 600), (3000, 300), (7000, 0):  # noqa: B007
            assert (engine.clock.now() - engine.store.time()) / SECOND == pytest.approx(ahead, abs=5)


@pytest.mark.stores("redis")
def test_a_clock_that_was_a_year_ahead_is_believed_when_it_is_set_right(site):
    with stepped_back(site, -365 * 86400):
        Sweeper(site.engine)._sweep()
    site.engine.clock.doubt()
    assert abs(site.engine.clock.now() - site.engine.store.time()) < 5 * SECOND
