"""Tasks that fail as a test tells them to."""

from datetime import timedelta

import pytest
from celery.exceptions import Ignore, Reject

from celery_idem import RetryPolicy, Snooze, idempotent_task

from ..support import ledger

in_memory = pytest.mark.stores("memory")


class Declined(Exception):
    def __init__(self, card, code):
        super().__init__(f"{card} was declined with {code}")


ERRORS = {
    "declined": lambda: Declined("visa", 51),
    "timeout": TimeoutError,
    "bug": KeyError,
    "snooze": lambda: Snooze(timedelta(minutes=1)),
    "ignore": Ignore,
    "reject": Reject,
    "requeue": lambda: Reject(requeue=True),
}


def act(script):
    """Each run raises the next error of the script, and the run after the last succeeds."""
    ledger.note("run")
    if (run := len(ledger.read("run"))) <= len(script):
        raise ERRORS[script[run - 1]]()
    return "done"


policies = [RetryPolicy(on=Declined, attempts=1, no_effect=True), RetryPolicy(on=TimeoutError, attempts=3, wait=10)]
pay = idempotent_task(name="pay", retry=policies)(act)
default = idempotent_task(name="default")(act)
fragile = idempotent_task(name="fragile", on_crash="fail")(act)
auto = idempotent_task(name="auto", autoretry_for=(Exception,), dont_autoretry_for={KeyError}, max_retries=2)(act)


@idempotent_task(bind=True, max_retries=2)
def manual(self, failures, label="first"):
    ledger.note("manual", [label, self.request.retries])
    if self.request.retries < failures:
        raise self.retry(countdown=1, kwargs={"label": "again"})
    return label


def run_out(local, job):
    for _ in range(40):
        local.drain()
        local.advance(4000)
    return job.state
