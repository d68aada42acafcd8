"""Products, orders and imports."""

from uuid import uuid4

from celery_idem import get_job
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.urls import reverse


class Product(models.Model):
    sku = models.CharField(max_length=40, unique=True)
    name = models.CharField(max_length=200)
    price = models.DecimalField(max_digits=8, decimal_places=2, validators=[MinValueValidator(0)])
    stock = models.PositiveIntegerField(validators=[MaxValueValidator(10**9)])

    def __str__(self):
        return self.name


class Order(models.Model):
    class Status(models.TextChoices):
        PLACED = "placed"
        COMPLETED = "completed"
        FAILED = "failed"

    token = models.UUIDField(default=uuid4, unique=True)
    email = models.EmailField()
    product = models.ForeignKey(Product, models.PROTECT)
    quantity = models.PositiveIntegerField()
    cents = models.PositiveBigIntegerField()
    reserved = models.BooleanField(default=False)
    status = models.CharField(max_length=10, choices=Status, default=Status.PLACED)

    def __str__(self):
        return f"Order {self.pk}"

    def get_absolute_url(self):
        return reverse("order", args=[self.token])


class AuditEntry(models.Model):
    order = models.ForeignKey(Order, models.PROTECT)
    action = models.CharField(max_length=40)
    at = models.DateTimeField(auto_now_add=True)

    class Meta:
        verbose_name_plural = "audit entries"

    def __str__(self):
        return f"Order {self.order_id} {self.action}"


class Upload(models.Model):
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
