"""Tasks that many tests use. Each run leaves an entry in the ledger."""

import time

from celery_idem import RetryPolicy, idempotent_task

from . import ledger

QUICK = RetryPolicy(wait=0.05, max_wait=0.2)


@idempotent_task
def echo(value):
    ledger.note("echo", value)
    return value


@idempotent_task
def add(x, y):
    ledger.note("add", [x, y])
    return x + y


@idempotent_task(retry=QUICK)
def flaky(name, failures):
    if ledger.note("flaky", name) <= failures:
        raise ConnectionError(name)
    return name


@idempotent_task(retry=RetryPolicy(attempts=1))
def broken(name):
    """Fails at once, until the flag `mended` is set."""
    ledger.note("broken", name)
    if not ledger.flag("mended"):
        raise ValueError(name)
    return name


@idempotent_task
def blocked(name):
    """Runs until the flag `name` is set."""
    ledger.note("blocked", name)
    ledger.until(lambda: ledger.flag(name), 120)
    ledger.note("unblocked", name)
    return name


@idempotent_task
def nap(name, seconds):
    ledger.note("nap", name)
    time.sleep(seconds)
    ledger.note("woke", name)
    return name


@idempotent_task
def callback(received, name="callback"):
    ledger.note(name, received)
    return received
