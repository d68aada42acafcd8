"""What waits for the outside world: a payment by bank transfer, and the approval of a large refund."""

from celery_idem import workflow
from django.conf import settings

from .events import refund_decided, transfer_received
from .models import Order
from .tasks import accept_transfer, expire_order, note_refund, order_flow, refund, return_transfer


@workflow(key="order_id")
def collect_transfer(order_id: int, cents: int) -> None:
    transfer = transfer_received.wait(order_id, timeout=settings.TRANSFER_TIMEOUT)
    if transfer and transfer["cents"] == cents:
        # From here on it is the same chain as for a card, which refunds by itself if the product is sold out.
        order_flow(order_id, accept_transfer.si(transfer["charge_id"], order_id)).delay()
    else:
        expire_order(order_id)
        if transfer:
            return_transfer.delay(transfer["charge_id"])
    # Money can still come: too late, or for a second time.
    while transfer := transfer_received.wait(order_id, timeout=settings.LATE_TRANSFERS):
        return_transfer.delay(transfer["charge_id"])


@workflow(key="order_id")
def handle_refund(order_id: int, charge_id: int, cents: int) -> bool:
    if cents > settings.LARGE_REFUND_CENTS:
        note_refund(order_id, Order.Refund.PENDING)
        decision = refund_decided.wait(order_id)
        if not decision["approved"]:
            note_refund(order_id, Order.Refund.REFUSED)
            return False
    note_refund(order_id, Order.Refund.GRANTED)
    refund(charge_id, order_id)
    return True
