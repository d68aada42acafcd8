"""Workflows on real workers: webhooks at any moment, kills, revocation, and long rows of steps."""

import os
import signal
import time
from collections import Counter
from contextvars import ContextVar

import pytest

from celery_idem import Cancelled, find_jobs, idempotent_task, remember, sleep, workflow
from celery_idem.model.rows import SECOND, Phase

from ..support import ledger
from ..support.ledger import until
from ..support.tasks import blocked, echo, flaky
from ..support.workflows import CardDeclined, charge, notify, paid, ran, refund, ship, suspend

language = ContextVar("language", default="none")


@workflow
def await_payment(invoice_id, timeout):
    first = paid.wait(invoice_id, timeout)
    (ship if first else suspend)(invoice_id)
    # The next pass must see what this one saw, and a publication that came too late is still there.
    return [bool(first), bool(paid.wait(invoice_id, 2))]


@workflow
def order(number):
    charge(number)
    blocked("go")
    paid.wait(number)
    try:
        sleep(3600)
    except Cancelled:
        refund(number)


@workflow
def dies_once():
    charge(1)
    if not ledger.flag("died"):
        ledger.set_flag("died")
        os.kill(os.getpid(), signal.SIGKILL)
    return ship(1)


@idempotent_task
def which_language(number):
    return language.get()


@idempotent_task(atomic="ATOMIC" in os.environ)  # With a Redis store, a worker would refuse to start.
def book(number):
    ledger.note("book", number)
    return number


@workflow
def in_a_row(count):
    ledger.write("pass")
    began, results = remember(time.time), [(echo if number % 2 else book)(number) for number in range(count)]
    try:
        charge(began)
    except CardDeclined:
        notify("declined")
    reset = language.set("de")
    try:
        return [results == list(range(count)), which_language(1), flaky("row", 1)]
    finally:
        language.reset(reset)


def is_waiting(job):
    record = job._read()
    return record.phase is Phase.PARKED and record.wait.call and record


def test_a_webhook_that_comes_early_twice_late_never_or_at_the_timeout_gives_the_right_end(site):
    site.configure(imports=[__name__])
    paid.publish("early")
    jobs = {name: await_payment.delay(name, 100) for name in ("early", "twice")}
    jobs |= {name: await_payment.delay(name, 0.2) for name in ("late", "never")}
    for worker in [site.worker(wait=False), site.worker(wait=False)]:
        site.await_ready(worker)
    until(lambda: "late" in ledger.values("suspend"))
    paid.publish("late")
    until(lambda: is_waiting(jobs["twice"]))
    paid.publish("twice"), paid.publish("twice")

    racers = [await_payment.delay(number, 3) for number in range(16)]
    deadlines = [until(lambda job=job: is_waiting(job) or (job.ready() and job._read())).time for job in racers]
    for moment, number in sorted((at + (n - 8) * 0.004 * SECOND, n) for n, at in enumerate(deadlines)):
        time.sleep(max(0, moment - site.engine.clock.now()) / SECOND)
        paid.publish(number)

    assert {name: job.get(60) for name, job in jobs.items()} == {
        "early": [True, False],
        "twice": [True, False],
        "late": [False, True],
        "never": [False, False],
    }
    ends = [job.get(60) for job in racers]
    assert all(end in ([True, False], [False, True]) for end in ends)
    assert Counter((entry.what, entry.value) for entry in ledger.read()) == {
        ("ship" if job.get()[0] else "suspend", job.args[0]): 1 for job in (*jobs.values(), *racers)
    }


def test_a_workflow_outlives_its_workers_in_a_step_in_a_wait_and_in_its_own_code(site):
    site.configure(imports=[__name__], worker_lost_wait=0.5)
    worker, job = site.worker(), order.delay(7)
    until(lambda: ledger.read("blocked"))
    worker.kill()
    ledger.set_flag("go")
    worker = site.worker()
    assert not until(lambda: is_waiting(job)).token
    worker.kill()
    paid.publish(7)
    site.worker()
    until(lambda: (record := is_waiting(job)) and record.wait.until)
    job.revoke()
    with pytest.raises(Cancelled):
        job.get(60)
    assert dies_once.delay().get(60) == 1
    assert ran() == ["charge", "blocked", "blocked", "unblocked", "refund", "charge", "ship"]


def test_a_worker_runs_steps_in_a_row_with_far_fewer_passes(site):
    site.configure({"lease": 10}, imports=[__name__])
    ledger.set_flag("break-charge")
    site.worker(env={"ATOMIC": "1"} if site.store == "postgres" else {})
    assert in_a_row.delay(200).get(120) == [True, "none", "row"]
    assert [entry.value for entry in ledger.read() if entry.what in ("echo", "book")] == list(range(200))
    assert len(ledger.read("pass")) < 100
    assert (ran().count("charge"), ran().count("notify"), find_jobs(state="FAILURE").count()) == (1, 1, 0)
