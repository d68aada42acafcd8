"""Workflows, steps and events that the tests of workflows share. Each step leaves an entry in the ledger."""

from datetime import timedelta

from celery_idem import PER_CALL, Event, RetryPolicy, idempotent_task, workflow

from . import ledger

ONCE = RetryPolicy(attempts=1)
paid = Event("tests.invoice.paid", key="invoice_id")


class CardDeclined(Exception):
    pass


def step(name, **options):
    """A task that returns its first argument, or fails while the flag `break-<name>` is set."""

    def body(value=None, extra=None):
        ledger.note(name, value)
        if ledger.flag(f"break-{name}"):
            raise CardDeclined(name)
        return value

    body.__name__ = name
    return idempotent_task(name=f"tests.workflows.{name}", retry=ONCE, **options)(body)


charge, ship, refund, suspend = map(step, ("charge", "ship", "refund", "suspend"))
remind, notify = step("remind"), step("notify", key=PER_CALL)


def ran():
    return [entry.what for entry in ledger.read()]


@workflow(ttl=timedelta(days=100))
def collect(invoice_id: int) -> str:
    for days in (1, 2, 4):
        if paid.wait(invoice_id, timeout=timedelta(days=days)):
            return "paid"
        try:
            charge(invoice_id)
            return "charged"
        except CardDeclined:
            remind(invoice_id, days)
    if paid.wait(invoice_id, timeout=timedelta(days=1)):
        return "paid"
    suspend(invoice_id)
    return "suspended"


script = {}


@workflow(ttl=timedelta(days=100))
def scripted(name):
    """Runs what the test has put into `script`, which it may change as a deploy would."""
    return script[name]()


def start(function, name="main", **options):
    script[name] = function
    return scripted.apply_async((name,), **options)


def deploy(function, name="main"):
    script[name] = function
