"""The shop's own admin pages. celery-idem adds those for jobs."""

from django.contrib import admin

from .models import AuditEntry, Order, Product

admin.site.register(Product, list_display=["sku", "name", "price", "stock"], search_fields=["sku", "name"])
admin.site.register(Order, list_display=["id", "email", "product", "quantity", "status"], raw_id_fields=["product"])
admin.site.register(AuditEntry, list_display=["order", "action", "at"])
