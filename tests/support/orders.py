"""The orders that the tests of the operator's tools look into."""

from celery_idem import chain, idempotent_task, step

from . import ledger
from .incident import ONCE


class SoldOut(Exception):
    pass


@idempotent_task(name="order.pay", retry=ONCE, on_crash="fail")
def pay(order_id, note="gift"):
    ledger.write("paid", order_id)


@idempotent_task(name="order.refund", retry=ONCE)
def refund(order_id):
    ledger.write("refunded", order_id)


@idempotent_task(name="order.reserve", retry=ONCE)
def reserve(order_id):
    if not ledger.flag("in stock"):
        raise SoldOut(f"nothing is left for order {order_id}")


@idempotent_task(name="order.ship", retry=ONCE)
def ship(order_id):
    ledger.write("shipped", order_id)


def order(id):
    return chain(step(pay.si(id, "for Ann"), undo=refund.si(id)), reserve.si(id), ship.si(id))
