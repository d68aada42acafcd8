"""Checkout and product import. Each saves a row and sends its jobs in one transaction: both happen, or neither."""

import json
from uuid import uuid4, uuid5

from django.contrib.admin.views.decorators import staff_member_required
from django.db import transaction
from django.shortcuts import get_object_or_404, redirect, render

from .forms import CheckoutForm, UploadForm
from .models import Order, Upload
from .tasks import import_upload, order_flow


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
    with transaction.atomic():
        order, created = Order.objects.get_or_create(
            token=token_for(form_id, email.lower(), product.pk, quantity),
            defaults={"email": email, "product": product, "quantity": quantity, "cents": int(price * 100) * quantity},
        )
        if created:
            order_flow(order.pk).delay()
    return show(order, created)


def order_detail(request, token):
    order = get_object_or_404(Order, token=token)
    refresh = order.status in Order.OPEN
    return render(request, "shop/order.html", {"title": order, "order": order, "refresh": refresh})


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
