"""Products, orders and imports."""

from decimal import Decimal
from uuid import uuid4

from celery_idem import get_job
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.db.models.signals import pre_delete
from django.dispatch import receiver
from django.urls import reverse


class Product(models.Model):
    sku = models.CharField(max_length=40, unique=True)
    name = models.CharField(max_length=200)
    price = models.DecimalField(max_digits=8, decimal_places=2, validators=[MinValueValidator(0)])
    stock = models.PositiveIntegerField(validators=[MaxValueValidator(10**9)])
    last_upload = models.PositiveBigIntegerField(default=0, editable=False)  # The id of the latest that set this.

    def __str__(self):
        return self.name


class Order(models.Model):
    class Status(models.TextChoices):
        AWAITING = "awaiting"
        EXPIRED = "expired"
        PLACED = "placed"
        UNRESOLVED = "unresolved"
        COMPLETED = "completed"
        DECLINED = "declined"
        REFUNDED = "refunded"

    class Refund(models.TextChoices):
        ASKED = "asked"
        PENDING = "pending", "Waits for approval"
        GRANTED = "granted"
        REFUSED = "refused"

    OPEN = (Status.PLACED, Status.UNRESOLVED)
    # In any other status, the shop has the money or may get it.
    UNPAID = (Status.DECLINED, Status.REFUNDED, Status.EXPIRED)

    token = models.UUIDField(default=uuid4, unique=True)
    email = models.EmailField()
    product = models.ForeignKey(Product, models.PROTECT)
    quantity = models.PositiveIntegerField()
    cents = models.PositiveBigIntegerField()
    reserved = models.BooleanField(default=False)
    sold_out = models.BooleanField(default=False)
    status = models.CharField(max_length=10, choices=Status, default=Status.PLACED)
    charge_id = models.PositiveBigIntegerField(null=True, editable=False)  # At the gateway.
    refund = models.CharField(max_length=10, choices=Refund, blank=True)  # What became of the buyer's request for one.

    def __str__(self):
        return f"Order {self.pk}"

    def get_absolute_url(self):
        return reverse("order", args=[self.token])

    def total(self):
        return Decimal(self.cents).scaleb(-2)

    def is_refundable(self):
        return self.status == self.Status.COMPLETED and bool(self.charge_id) and not self.refund

    def price(self):
        """As it was at the checkout."""
        return self.total() / self.quantity


@receiver(pre_delete, sender=Order)
def keep_paid_orders(instance, **kwargs):
    """Without its order, a payment could be neither completed nor traced. The lock holds off a charge that begins."""
    if Order.objects.select_for_update().get(pk=instance.pk).status not in Order.UNPAID:
        raise models.ProtectedError(
            f"{instance} cannot be deleted until it is expired, declined or refunded.", {instance}
        )


class AuditEntry(models.Model):
    order = models.ForeignKey(Order, models.PROTECT)
    action = models.CharField(max_length=40)
    at = models.DateTimeField(auto_now_add=True)

    class Meta:
        verbose_name_plural = "audit entries"

    def __str__(self):
        return f"Order {self.order_id} {self.action}"


class Upload(models.Model):
    token = models.UUIDField(null=True, unique=True)
    name = models.CharField(max_length=255)
    email = models.EmailField()
    rows = models.JSONField()
    batch_id = models.CharField(max_length=64, blank=True)
    summary = models.TextField(blank=True)

    def __str__(self):
        return self.name

    def get_absolute_url(self):
        return reverse("upload-detail", args=[self.pk])

    def rows_done(self):
        if not self.batch_id:
            return 0
        status = get_job(self.batch_id).status
        return status["succeeded"] + status["failed"] + status["cancelled"]
