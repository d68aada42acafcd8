"""A step that two sends share is undone once, by the last chain that wants it, with the call that really ran."""

import pytest

from celery_idem import RetryPolicy, chain, idempotent_task, step

from ..support import ledger

pytestmark = pytest.mark.stores("memory", "redis")


@idempotent_task(key="order")
def charge(order, cents):
    ledger.write("charge", cents)


@idempotent_task(key="order")
def refund(order, cents):
    ledger.write("refund", cents)


@idempotent_task(retry=RetryPolicy(attempts=1))
def reserve(item):
    raise LookupError(item)


def purchase(cents, item, wait):
    paid = step(charge.si(1, cents), undo=refund.si(1, cents))
    return chain(paid, reserve.si(item).set(countdown=wait)).delay()


def test_the_last_chain_to_fail_refunds_what_was_charged(local):
    first, second = purchase(1000, "lamp", 0), purchase(1200, "desk", 60)
    local.drain()
    assert (first.state, ledger.values("refund")) == ("FAILURE", [])
    local.advance(61)
    local.drain()
    assert (second.state, ledger.values("charge"), ledger.values("refund")) == ("FAILURE", [1000], [1000])
