"""What not to do: the whole order in one plain Celery task. Only the demo loads this."""

from celery import shared_task

from outside import Unavailable, analytics, gateway

from .models import Order
from .tasks import OutOfStock, audit_order, reserve, send_confirmation


@shared_task(autoretry_for=[Unavailable], default_retry_delay=0)
def process_order(order_id):
    order = Order.objects.get(pk=order_id)
    charge_id = gateway.charge(order_id, order.cents)
    try:
        reserve.run(order_id)
    except OutOfStock:
        gateway.refund(charge_id)
        order.status = Order.Status.REFUNDED
    else:
        send_confirmation.run(order_id)
        analytics.track("purchase", order_id)  # When this fails, the retry starts again from the top.
        audit_order.run(order_id)
        order.status = Order.Status.COMPLETED
    order.save(update_fields=["status"])
