"""The options and errors that decide whether a job is tried again."""

from datetime import timedelta
from uuid import uuid4

import pytest

from celery_idem import InProgress, RetryPolicy, idempotent_task
from celery_idem.bridge.native import adopt_message

from ..machine.test_states import begin, once
from ..support import ledger
from ..support.tasks import broken

in_memory = pytest.mark.stores("memory")


@idempotent_task(retry=RetryPolicy(attempts=1))
def calls_directly(name):
    ledger.note("caller")
    return once(name)


@idempotent_task(on_crash="fail", retry=RetryPolicy(on=ConnectionError, wait=timedelta(0)))
def careful(name):
    raise ConnectionError if ledger.note("careful") == 1 else KeyError


@idempotent_task(autoretry_for=(KeyError,), retry_backoff=10, retry_backoff_max=15, retry_jitter=False)
def backs_off(name):
    raise KeyError


@in_memory
def test_a_job_that_lets_in_progress_escape_waits_and_uses_no_attempt(local):
    end = begin(local, once.delay("a"))
    with pytest.raises(InProgress):
        once("a")
    job = calls_directly.delay("a")
    for _ in range(3):
        assert (local.drain(), job.state) == (1, "RETRY")
        local.advance(2)
    end()
    local.drain()
    assert (job.get(), [entry.attempt for entry in ledger.read("caller")]) == ("elsewhere", [1] * 4)


@in_memory
def test_on_crash_fail_retries_the_errors_that_its_own_policy_names(local):
    job = careful.delay("a")
    assert (local.drain(), job.state, type(job.result)) == (2, "FAILURE", KeyError)


@in_memory
def test_the_companions_of_autoretry_for_set_the_waits(local):
    job = backs_off.delay("a")
    local.drain()
    for wait in (10, 15, 15):
        local.advance(wait - 2)
        assert local.drain() == 0
        local.advance(2)
        assert local.drain() == 1
    assert job.failed()


@in_memory
def test_a_redelivered_message_revives_nothing(local, site):
    def deliver(id):
        adopt_message(local.engine, broken.name, ["a"], {}, {"id": id, "properties": {"delivery_tag": f"tag {id}"}})
        local.drain()
        return len(ledger.read("broken"))

    first, second = str(uuid4()), str(uuid4())
    assert [deliver(id) for id in (first, first, second)] == [1, 1, 2]
