"""A shop whose gateway honours idempotency keys, and a way to kill a worker's process at a chosen moment."""

import os
import signal

from celery import signals

from celery_idem import RetryPolicy, chain, current_job, group, idempotent_task, step
from celery_idem.compat.publishing import Publisher
from celery_idem.runtime.engine import Engine

from . import ledger

POLICY = RetryPolicy(on=ConnectionError, attempts=3, wait=lambda error, attempt: 0)


def moment():
    """Kill this process if this is the moment that the test has chosen. All processes count together."""
    if ledger.flag("counting"):
        with open(ledger.folder() / "moments", "ab", buffering=0) as file:
            file.write(b".")
            number = file.tell()
        if ledger.flag(f"die-at-{number}"):
            ledger.write("died", number)
            os.kill(os.getpid(), signal.SIGKILL)


def between_moments(action):
    def wrapper(*args):
        moment()
        result = action(*args)
        moment()
        return result

    return wrapper


@signals.worker_process_init.connect
def make_mortal(**ignored):
    """Put a moment before and after each of this process's commits or messages, as IDEM_TEST_MORTAL says."""
    for name in os.environ.get("IDEM_TEST_MORTAL", "").split():
        owner = Engine.of().store if name == "commit" else Publisher
        setattr(owner, name, between_moments(getattr(owner, name)))


def declare(name, **options):
    def body(order):
        ledger.note(f"try {name}", order)
        if ledger.flag(f"{name} is down"):
            raise ConnectionError(name)
        if ledger.flag(f"{name} refuses"):
            raise ValueError(name)
        ledger.until(lambda: not ledger.flag(f"{name} hangs"), 120)
        ledger.note(name, order)
        return f"{name}-{current_job().idempotency_key}"

    return idempotent_task(name=f"store.{name}", retry=POLICY, **options)(body)


NAMES = ("charge", "refund", "reserve", "release", "ship", "mail", "audit")
charge, refund, reserve, release, ship, mail, audit = map(declare, NAMES)


def paid(order):
    return step(charge.si(order), undo=refund.si(order))


def critical(order):
    return chain(paid(order), step(reserve.si(order), undo=release.si(order)), ship.si(order))


def whole_order(order):
    return chain(critical(order), group(mail.si(order), audit.si(order)))


def effects(order):
    """What the outside world has seen of an order, given that it ignores an idempotency key that it knows."""
    entries = [entry for entry in ledger.read() if entry.what in NAMES and entry.value == order]
    return list({entry.key: entry.what for entry in entries}.values())
