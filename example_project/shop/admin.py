"""The shop's own admin pages. celery-idem adds those for jobs."""

from django.contrib import admin

from .models import AuditEntry, Order, Product

admin.site.register(Product, list_display=["sku", "name", "price", "stock"], search_fields=["sku", "name"])
admin.site.register(AuditEntry, list_display=["order", "action", "at"])


@admin.register(Order)
class OrderAdmin(admin.ModelAdmin):
    """An order belongs to its jobs. Staff may only set the status of an open one, after settling it by hand."""

    list_display = ["id", "email", "product", "quantity", "total", "status"]
    list_filter = ["status"]
    readonly_fields = ["email", "product", "quantity", "total", "reserved", "sold_out"]
    fields = [*readonly_fields, "status"]

    def has_add_permission(self, request):
        return False

    def has_change_permission(self, request, obj=None):
        return super().has_change_permission(request, obj) and (not obj or obj.status in Order.OPEN)

    def has_delete_permission(self, request, obj=None):
        return super().has_delete_permission(request, obj) and (not obj or obj.status in Order.UNPAID)
