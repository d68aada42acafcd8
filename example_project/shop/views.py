"""Checkout and product import. Each saves a row and sends its jobs in one transaction: both happen, or neither."""

from django.contrib.admin.views.decorators import staff_member_required
from django.db import transaction
from django.shortcuts import get_object_or_404, redirect, render

from .forms import CheckoutForm, UploadForm
from .models import Order, Upload
from .tasks import import_upload, order_flow


def checkout(request):
    form = CheckoutForm(request.POST or None)
    if not form.is_valid():
        return render(request, "shop/form.html", {"title": "Checkout", "form": form})
    data = form.cleaned_data
    cents = int(data["product"].price * 100) * data["quantity"]
    with transaction.atomic():
        order, created = Order.objects.get_or_create(token=data["token"], defaults={**data, "cents": cents})
        if created:
            order_flow(order.pk).delay()
    return redirect(order)


def order_detail(request, token):
    order = get_object_or_404(Order, token=token)
    return render(request, "shop/order.html", {"title": order, "order": order, "refresh": order.status == "placed"})


@staff_member_required
def upload_products(request):
    form = UploadForm(request.POST or None, request.FILES or None)
    if not form.is_valid():
        return render(request, "shop/form.html", {"title": "Import products", "form": form})
    data = form.cleaned_data
    with transaction.atomic():
        upload = Upload.objects.create(name=data["file"].name, email=data["email"], rows=form.rows)
        import_upload.delay(upload.pk)
    return redirect(upload)


@staff_member_required
def upload_detail(request, pk):
    upload = get_object_or_404(Upload, pk=pk)
    return render(request, "shop/upload.html", {"title": upload, "upload": upload, "refresh": not upload.summary})
