"""In a test, jobs and the code under test read one clock, whoever moves it."""

import time
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone

import pytest
import time_machine
from celery import shared_task
from freezegun import freeze_time

from celery_idem import Event, Limit, RetryPolicy, Snooze, chain, group, idempotent_task, sleep, workflow
from celery_idem.harness import Harness

from ..support import ledger
from ..support.tasks import broken, echo, flaky

pytestmark = pytest.mark.stores("memory")
START, DAY, HOUR = datetime(2020, 3, 1, tzinfo=timezone.utc), timedelta(days=1), timedelta(hours=1)
paid = Event("clock.paid", key="invoice")


def now():
    return datetime.now(timezone.utc)


@idempotent_task(retry=RetryPolicy(attempts=1))
def charge(invoice):
    ledger.note("charge", now().timestamp())
    raise PermissionError(invoice)


@workflow
def collect(invoice, catches=True):
    for days in (1, 2, 4):
        if paid.wait(invoice, timeout=days * DAY):
            return "paid"
        try:
            charge(invoice)
        except PermissionError:
            if not catches:
                raise
    sleep(DAY)
    return "suspended"


@idempotent_task
def daily(number):
    ledger.note("daily", number)
    daily.apply_async([number + 1], countdown=DAY.total_seconds())


@idempotent_task
def on_time(eta):
    assert now() >= eta
    ledger.note("order", "job")


@shared_task(bind=True)
def plain(self, failures=0):
    ledger.write("order", "plain")
    if self.request.retries < failures:
        raise self.retry(exc=KeyError("plain"), countdown=60, max_retries=1)


@idempotent_task(limit=Limit(rate="2/h"))
def paced(number):
    ledger.note("paced", number)


@contextmanager
def real(local):
    yield local.advance


@contextmanager
def freezegun(local, **options):
    with freeze_time(START, **options) as frozen:
        yield lambda delta: frozen.move_to(now() + delta)


@contextmanager
def machine(local, **options):
    with time_machine.travel(START, **options) as traveller:
        yield traveller.shift


CLOCKS = {
    "real": real,
    "freezegun": freezegun,
    "freezegun-ticking": lambda local: freezegun(local, tick=True),
    "time-machine": lambda local: machine(local, tick=False),
    "time-machine-ticking": machine,
}


@pytest.fixture(params=CLOCKS)
def move(request, local):
    """Moves time in the way of the library that the test is under."""
    with CLOCKS[request.param](local) as move:
        yield move


@pytest.mark.parametrize("by_fixture", [False, True])
def test_an_eta_and_a_countdown_fall_due_by_the_time_that_the_code_sees(local, move, by_fixture):
    move, began = local.advance if by_fixture else move, now()
    move(3 * DAY)
    assert (now() - began).days == 3
    jobs = echo.apply_async([1], eta=now() + HOUR), echo.apply_async([2], countdown=3600)
    plain.apply_async(eta=now() + HOUR)
    move(HOUR * 0.9)
    assert local.drain() == 0
    move(HOUR * 0.1)
    assert (local.drain(), [job.sent_at.date() for job in jobs]) == (3, [(now() - HOUR).date()] * 2)


def test_jobs_keep_their_order_and_flows_end_while_time_stands_still(local, move):
    echo.delay_many((number,) for number in range(20))
    for number in range(20, 40):
        echo.delay(number)
    flow = chain(group(echo.si(f"member {number}") for number in range(1200)), echo.si("last")).delay()
    local.drain()
    assert (ledger.values("echo")[:40], flow.result) == ([*range(40)], "last")


@pytest.mark.stores("memory", "redis", "postgres")
def test_eight_days_of_dunning_are_one_call(local, move):
    began, job = now(), collect.delay(42)
    local.run_for(8 * DAY, raise_errors=True)
    days = [round((at - began.timestamp()) / 86400, 2) for at in ledger.values("charge")]
    assert (job.result, days, (now() - began).days) == ("suspended", [1, 3, 7], 8)


def test_run_for_runs_each_at_its_moment_up_to_the_very_end(local, move):
    daily.delay(0)
    for hours in (3, 1):
        on_time.apply_async([eta := now() + hours * HOUR], eta=eta)
    plain.apply_async(countdown=7200)
    paced.delay_many((number,) for number in range(5))
    local.run_for(8 * DAY, raise_errors=True)
    assert (ledger.values("daily"), ledger.values("order")) == ([*range(9)], ["job", "plain", "job"])
    assert ledger.values("paced") == [*range(5)]


def test_frozen_time_moves_by_exactly_the_duration(local):
    with time_machine.travel(START, tick=False):
        daily.delay(0)
        local.run_for(3 * DAY + HOUR)
        assert now() == START + 3 * DAY + HOUR


def test_the_real_time_comes_back_with_the_fixtures_end(site):
    began = time.time()
    with Harness(site.app) as idem:
        idem.advance(400 * DAY)
        with freeze_time(START):
            idem.advance(DAY)
            assert now() == START + DAY
        assert time.time() - began > 400 * 86400
    assert time.time() - began < 86400


def test_raise_errors_raises_what_still_stands_with_the_jobs_traceback(local):
    flaky.delay("for ever", 99)
    with pytest.raises(ConnectionError, match="for ever") as raised:
        local.drain(raise_errors=True)
    assert "in flaky" in str(raised.value.__cause__)
    local.run_for(60)
    for send, error in [
        (lambda: chain(echo.si(1), broken.si("step")).delay(), ValueError),
        (lambda: collect.delay(1, catches=False), PermissionError),
        (lambda: plain.delay(failures=2), KeyError),
    ]:
        send()
        with pytest.raises(error):
            local.run_for(2 * DAY, raise_errors=True)


def test_raise_errors_passes_over_what_was_dealt_with(local, site):
    @idempotent_task(bind=True, shared=False, name=f"careful-{site.name}")
    def careful(self, how):
        with pytest.raises(ValueError, match=how):
            broken(how)
        raise Snooze(DAY) if how == "snooze" else self.retry(countdown=86400)

    broken.delay("earlier")
    local.drain()
    local.crash(echo)
    jobs = [flaky.delay("twice", 2), echo.delay(1), careful.delay("snooze"), careful.delay("poll")]
    plain.delay(failures=1)
    local.run_for(HOUR, raise_errors=True)
    assert [job.state for job in jobs] == ["SUCCESS", "SUCCESS", "RETRY", "RETRY"]
