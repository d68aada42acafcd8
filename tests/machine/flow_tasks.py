"""Tasks that the tests of flows share."""

from celery_idem import Batch, RetryPolicy, idempotent_task

from ..support import ledger
from ..support.tasks import broken


@idempotent_task(ttl=60)
def brief(name):
    ledger.note("brief", name)
    return name


@idempotent_task
def constant(name):
    return 0


@idempotent_task(ttl=60)
def opens_batch(name):
    ledger.note("opened", name)
    with Batch() as batch:
        batch.add(broken.si(name))


@idempotent_task(key="order_id", retry=RetryPolicy(attempts=1))
def pay(order_id, card):
    ledger.note("pay", card)
    if card == "expired":
        raise ValueError(card)


def ran():
    return [(entry.what, entry.value) for entry in ledger.read()]
