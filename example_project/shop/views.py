"""Checkout, refunds and product import. Each saves a row and sends its jobs in one transaction."""

import json
from uuid import uuid4, uuid5

from django.contrib.admin.views.decorators import staff_member_required
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils.crypto import constant_time_compare
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from outside import gateway

from .events import transfer_received
from .forms import CheckoutForm, UploadForm
from .models import Order, Upload
from .tasks import import_upload, order_flow
from .workflows import collect_transfer, handle_refund


def new_form(request, view):
    """Gives a form an id in its address. A hidden field would get a new one when Back fetches the page again."""
    return redirect(view, form_id=uuid4())


def token_for(form_id, *content):
    """Equal for a double click, and for Back and submit. A form that was changed in between asks for something new."""
    return uuid5(form_id, json.dumps(content))


def show(row, created):
    return redirect(row.get_absolute_url() + ("" if created else "?repeated"))


def checkout(request, form_id):
    form = CheckoutForm(request.POST or None)
    if not form.is_valid():
        return render(request, "shop/form.html", {"title": "Checkout", "button": "Pay", "form": form})
    email, quantity = form.cleaned_data["email"], form.cleaned_data["quantity"]
    product, price = form.cleaned_data["offer"]
    by_transfer = form.cleaned_data["method"] == "transfer"
    fields = {"email": email, "product": product, "quantity": quantity, "cents": int(price * 100) * quantity}
    with transaction.atomic():
        order, created = Order.objects.get_or_create(
            token=token_for(form_id, email.lower(), product.pk, quantity, by_transfer),
            defaults={**fields, "status": Order.Status.AWAITING if by_transfer else Order.Status.PLACED},
        )
        if created and by_transfer:
            collect_transfer.delay(order.pk, order.cents)
        elif created:
            order_flow(order.pk).delay()
    return show(order, created)


def order_detail(request, token):
    order = get_object_or_404(Order, token=token)
    refresh = order.status in (*Order.OPEN, Order.Status.AWAITING)
    refresh |= order.status == Order.Status.COMPLETED and order.refund not in ("", Order.Refund.REFUSED)
    return render(request, "shop/order.html", {"title": order, "order": order, "refresh": refresh})


@require_POST
def ask_for_refund(request, token):
    with transaction.atomic():
        order = get_object_or_404(Order.objects.select_for_update(), token=token)
        if order.is_refundable():
            order.refund = Order.Refund.ASKED
            order.save(update_fields=["refund"])
            handle_refund.delay(order.pk, order.charge_id, order.cents)
    return redirect(order)


@csrf_exempt
@require_POST
def transfer_webhook(request):
    """The gateway may send this twice, or before the workflow has begun to wait. Neither needs any code here."""
    if not constant_time_compare(request.headers.get("Signature", ""), gateway.signature(request.body)):
        raise PermissionDenied
    data = json.loads(request.body)
    transfer_received.publish(data["order_id"], charge_id=data["charge_id"], cents=data["cents"])
    return HttpResponse(status=204)


@staff_member_required
def upload_products(request, form_id):
    form = UploadForm(request.POST or None, request.FILES or None)
    if not form.is_valid():
        return render(request, "shop/form.html", {"title": "Import products", "button": "Import", "form": form})
    data = form.cleaned_data
    with transaction.atomic():
        upload, created = Upload.objects.get_or_create(
            token=token_for(form_id, data["email"].lower(), data["rows"]),
            defaults={"name": data["file"].name, "email": data["email"], "rows": data["rows"]},
        )
        if created:
            import_upload.delay(upload.pk)
    return show(upload, created)


@staff_member_required
def upload_detail(request, pk):
    upload = get_object_or_404(Upload, pk=pk)
    return render(request, "shop/upload.html", {"title": upload, "upload": upload, "refresh": not upload.summary})
