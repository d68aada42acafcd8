"""The shop's jobs, each with one operation. Their queues and limits are in settings.py."""

from celery.exceptions import Ignore
from celery_idem import Batch, RetryPolicy, Snooze, chain, current_job, get_job, idempotent_task, step
from django.conf import settings
from django.core.mail import send_mail
from django.db import transaction
from django.db.models import F

from outside import analytics, gateway

from . import catalogue
from .events import order_completed
from .models import AuditEntry, Order, Product, Upload

# Only the Django store can commit a job's record together with its rows. So that the shop is also right on Redis,
# the atomic tasks here are safe to repeat as well.
ATOMIC = settings.CELERY_IDEM["store"] == "django"


class OutOfStock(Exception):
    pass


def order_flow(order_id, payment=None):
    # Once the inner chain has succeeded it is final: no later failure refunds the order.
    paid = step(payment or charge.si(order_id), undo=refund.s(order_id))
    sale = chain(paid, reserve.si(order_id), on_failure=flag_order.s(order_id))
    return chain(sale, complete_order.si(order_id))


def update_order(order_id, **fields):
    """Each step records its own outcome. `on_failure` could not: it does not run again when a retried flow fails."""
    Order.objects.filter(pk=order_id).update(**fields)


def waiting_status():
    """A second attempt means that the first got no answer from the gateway, which may have moved the money."""
    return Order.Status.PLACED if current_job().attempt == 1 else Order.Status.UNRESOLVED


@idempotent_task(retry=[RetryPolicy(on=gateway.CardDeclined, attempts=1, no_effect=True), RetryPolicy()])
def charge(order_id: int) -> int:
    update_order(order_id, status=waiting_status(), sold_out=False)
    order = Order.objects.get(pk=order_id)
    try:
        charge_id = gateway.charge(order_id, order.cents, idempotency_key=current_job().idempotency_key)
    except gateway.CardDeclined:
        update_order(order_id, status=Order.Status.DECLINED)
        raise
    update_order(order_id, charge_id=charge_id)
    return charge_id


@idempotent_task
def accept_transfer(charge_id: int, order_id: int) -> int:
    """As `charge`, for money that has come by itself. If it was refunded, a retry of the order must not take it."""
    if Order.objects.get(pk=order_id).status == Order.Status.REFUNDED:
        raise Ignore
    update_order(order_id, status=Order.Status.PLACED, charge_id=charge_id)
    return charge_id


@idempotent_task
def return_transfer(charge_id: int) -> None:
    gateway.refund(charge_id, idempotency_key=current_job().idempotency_key)


@idempotent_task
def expire_order(order_id: int) -> None:
    update_order(order_id, status=Order.Status.EXPIRED)


@idempotent_task
def note_refund(order_id: int, state: str) -> None:
    update_order(order_id, refund=state)


@idempotent_task
def refund(charge_id: int, order_id: int) -> None:
    update_order(order_id, status=waiting_status())
    gateway.refund(charge_id, idempotency_key=current_job().idempotency_key)
    update_order(order_id, status=Order.Status.REFUNDED)


@idempotent_task(retry=[RetryPolicy(on=OutOfStock, attempts=1), RetryPolicy()])
def reserve(order_id: int) -> None:
    order = Order.objects.get(pk=order_id)
    try:
        with transaction.atomic():
            if Order.objects.filter(pk=order_id, reserved=False).update(reserved=True):
                in_stock = Product.objects.filter(pk=order.product_id, stock__gte=order.quantity)
                if not in_stock.update(stock=F("stock") - order.quantity):
                    raise OutOfStock(f"Fewer than {order.quantity} are left")
    except OutOfStock:
        update_order(order_id, sold_out=True)  # With atomic=True, the error would roll this back too.
        raise


@idempotent_task
def flag_order(status, order_id: int) -> None:
    """For a sale that failed with no outcome on record, as when someone has revoked its charge."""
    Order.objects.filter(pk=order_id, status=Order.Status.PLACED).update(status=Order.Status.UNRESOLVED)


@idempotent_task
def complete_order(order_id: int) -> None:
    update_order(order_id, status=Order.Status.COMPLETED)
    order_completed.publish(order_id)


@order_completed.subscribe
@idempotent_task
def send_confirmation(order_id: int) -> None:
    order = Order.objects.get(pk=order_id)
    send_mail(f"Your order {order_id}", f"{order.quantity} x {order.product} is on its way.", None, [order.email])


@order_completed.subscribe
@idempotent_task
def track_order(order_id: int) -> None:
    try:
        analytics.track("purchase", order_id, idempotency_key=current_job().idempotency_key)
    except analytics.TooManyRequests as error:
        raise Snooze(error.retry_after) from error


@order_completed.subscribe
@idempotent_task(atomic=ATOMIC)
def audit_order(order_id: int) -> None:
    AuditEntry.objects.get_or_create(order_id=order_id, action="completed")


@idempotent_task
def import_upload(upload_id: int) -> None:
    with Batch(on_complete=send_summary.s(upload_id)) as batch:
        Upload.objects.filter(pk=upload_id).update(batch_id=batch.job.id)
        batch.add(import_row.s(upload_id, row) for row in Upload.objects.get(pk=upload_id).rows)


@idempotent_task(atomic=ATOMIC, retry=[RetryPolicy(on=catalogue.BadRow, attempts=1), RetryPolicy()])
def import_row(upload_id: int, row: dict) -> None:
    """Jobs run in any order, so a row replaces only what an earlier upload wrote."""
    fields = {**catalogue.product(row), "last_upload": upload_id}
    product, created = Product.objects.get_or_create(sku=fields["sku"], defaults=fields)
    if not created:
        Product.objects.filter(pk=product.pk, last_upload__lt=upload_id).update(**fields)


@idempotent_task
def send_summary(status, upload_id: int) -> None:
    upload = Upload.objects.get(pk=upload_id)
    lines = [f"Imported {status['succeeded']:,} of {status['total']:,} rows."]
    newer = set(Product.objects.filter(last_upload__gt=upload_id).values_list("sku", flat=True))
    if overtaken := newer & {row.get("sku") for row in upload.rows}:
        lines.append(f"A later upload has set {len(overtaken):,} of these products, and its values stand.")
    lines += [f"Line {job.args[1]['line']}: {job.result}" for job in get_job(status["id"]).members(state="FAILURE")]
    upload.summary = "\n".join(lines)
    upload.save(update_fields=["summary"])
    send_mail(f"Your import of {upload.name!r}", upload.summary, None, [upload.email])
