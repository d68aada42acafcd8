"""What errors and crashes lead to: retry policies, Celery's retry options and `on_crash`."""

import asyncio
import os
import signal
import time
from datetime import timedelta

import pytest

from celery_idem import IdempotentTask, OutcomeUnknown, RetryPolicy, current_job, idempotent_task

from ..support import ledger
from ..support.ledger import until
from ..support.tasks import QUICK, echo
from .scripted import Declined, act, fragile, in_memory, manual, pay, run_out


@idempotent_task(retry=QUICK)
async def awaited(name):
    await asyncio.sleep(0)
    if ledger.note("awaited") == 1:
        raise ConnectionError
    return current_job().attempt


@idempotent_task(retry=QUICK)
def unlucky(name):
    attempt = ledger.note("unlucky")
    if attempt == 1:
        raise ConnectionError
    if attempt == 2:
        os.kill(os.getpid(), signal.SIGKILL)


@idempotent_task
def poison(name):
    ledger.note("poison")
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_first_matching_policy_decides_and_the_wait_doubles(local):
    job = pay.delay(["timeout"] * 3)
    assert (local.drain(), job.state, type(job.result)) == (1, "RETRY", TimeoutError)
    for early, rest in ((9, 4), (19, 7)):
        local.advance(early)
        assert local.drain() == 0
        local.advance(rest)
        assert local.drain() == 1
    assert job.failed()
    assert "TimeoutError" in job.traceback
    assert [run.attempt for run in ledger.read("run")] == [1, 2, 3]
    assert len({run.key for run in ledger.read("run")}) == 1


@in_memory
def test_an_error_that_no_policy_names_fails_at_once(local):
    job = pay.delay(["bug"])
    local.drain()
    with pytest.raises(KeyError):
        job.get()


@in_memory
def test_only_no_effect_gives_the_next_run_a_new_idempotency_key(local):
    script = ["bug", "declined"]
    job = pay.delay(script)
    local.drain()
    pay.delay(script)
    local.drain()
    with pytest.raises(Declined, match="visa was declined with 51"):
        job.get()
    pay.delay(script)
    local.drain()
    first, second, third = (run.key for run in ledger.read("run"))
    assert first == second != third


@in_memory
def test_the_idempotency_key_changes_once_a_success_is_forgotten(local):
    echo(1)
    local.advance(timedelta(days=6))
    echo(1)
    local.advance(timedelta(days=1))
    echo(1)
    first, second = ledger.read("echo")
    assert first.key != second.key


def test_the_default_policy_ends_within_a_day():
    waits = [RetryPolicy().delay(KeyError(), attempt) for attempt in range(1, 26)]
    assert waits[-1] is None
    assert 12 * 3600 < sum(waits[:-1]) < 24 * 3600
    assert RetryPolicy(wait=lambda error, attempt: timedelta(seconds=attempt)).delay(KeyError(), 7) == 7


def test_duplicates_leave_a_backoff_intact(local):
    job = pay.delay(["timeout"])
    local.drain()
    assert all(pay.delay(["timeout"]).duplicate for _ in range(10))
    assert local.drain() == 0
    local.advance(13)
    assert (local.drain(), job.get()) == (1, "done")


@in_memory
def test_snooze_and_a_requeue_use_no_attempt(local):
    job = pay.delay(["snooze"] * 4 + ["requeue"])
    assert (local.drain(), job.state) == (1, "RETRY")
    assert run_out(local, job) == "SUCCESS"
    assert [run.attempt for run in ledger.read("run")] == [1] * 6


@in_memory
@pytest.mark.parametrize(
    ("task", "script", "state", "runs"),
    [
        ("default", ["bug"] * 30, "FAILURE", 25),
        ("default", ["ignore"], "REVOKED", 1),
        ("default", ["reject"], "FAILURE", 1),
        ("fragile", ["timeout"], "FAILURE", 1),
        ("auto", ["timeout"] * 5, "FAILURE", 3),
        ("auto", ["snooze"] * 5, "SUCCESS", 6),
        ("auto", ["bug"], "FAILURE", 1),
    ],
)
def test_how_errors_end(local, site, task, script, state, runs):
    assert (run_out(local, site.app.tasks[task].delay(script)), len(ledger.read("run"))) == (state, runs)


def test_on_crash_fail_waits_for_a_person(local):
    local.crash(fragile)
    job = fragile.delay([])
    local.drain()
    local.advance(timedelta(days=400))
    assert fragile.delay([]).duplicate
    assert local.drain() == 0
    with pytest.raises(OutcomeUnknown):
        fragile([])
    job.resolve("checked")
    assert (fragile([]), len(ledger.read("run"))) == ("checked", 1)


def test_retries_crashes_and_countdowns_on_real_workers(site):
    options = {**site.conf["broker_transport_options"], "visibility_timeout": 1}
    site.configure({"lease": 20}, imports=[__name__], broker_transport_options=options)
    for worker in [site.worker(wait=False), site.worker(wait=False)]:
        site.await_ready(worker)
    sent = time.time()
    later, killer = echo.apply_async(["later"], countdown=6), poison.delay("x")

    assert manual.delay(1).get(30) == "again"
    first, second = ledger.read("manual")
    assert second.time - first.time >= 1

    assert awaited.delay("x").get(30) == 2

    unlucky.apply_async(["x"], queue="critical").get(30)
    assert [run.queue for run in ledger.read("unlucky")] == ["critical"] * 3

    until(killer.failed)
    assert (type(killer.result), len(ledger.read("poison"))) == (OutcomeUnknown, 3)

    later.get(30)
    (run,) = ledger.read("echo")
    assert run.time - sent >= 6


@in_memory
@pytest.mark.parametrize(
    ("options", "runs", "wait"),
    [({"max_retries": 1, "countdown": 50}, 2, 50), ({"max_retries": None, "countdown": None}, 4, 180)],
)
def test_retry_kwargs_give_the_count_and_the_wait_and_none_means_the_tasks_own(local, site, options, runs, wait):
    task = site.app.task(act, base=IdempotentTask, shared=False, autoretry_for=[KeyError], retry_kwargs=options)
    job = task.delay(["bug"] * 9)
    assert (local.run_for(wait - 1), local.run_for(2)) == (1, 1)
    assert (run_out(local, job), len(ledger.read("run"))) == ("FAILURE", runs)
