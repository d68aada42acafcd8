"""How retry policies count, and what they make of a computed wait."""

from datetime import timedelta

import pytest

from celery_idem import RetryPolicy, Snooze, idempotent_task

from ..support import ledger

pytestmark = pytest.mark.stores("memory")
NOW = {"wait": lambda error, attempt: timedelta(seconds=-0.2)}


@idempotent_task(retry=[RetryPolicy(on=KeyError, attempts=2, **NOW), RetryPolicy(attempts=5, **NOW)])
def raises(errors):
    attempt = ledger.note("raises")
    if attempt <= len(errors):
        raise {"k": KeyError, "o": OSError}[errors[attempt - 1]]


@idempotent_task
def late(name):
    ledger.note("late")
    if len(ledger.read("late")) == 1:
        raise Snooze(-0.2)


@pytest.mark.parametrize(
    ("errors", "state"), [("ooook", "SUCCESS"), ("koooo", "SUCCESS"), ("okok", "FAILURE"), ("kooooo", "FAILURE")]
)
def test_each_policy_counts_its_own_attempts_and_a_negative_wait_means_now(local, errors, state):
    job = raises.delay(errors)
    assert (local.drain(), job.state) == (len(errors) + (state == "SUCCESS"), state)
    if job.retry():
        assert local.drain() == len(errors)


def test_a_negative_snooze_means_now(local):
    job = late.delay("a")
    assert (local.drain(), job.state) == (2, "SUCCESS")
