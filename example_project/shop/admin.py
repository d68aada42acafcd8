"""The shop's own admin pages. celery-idem adds those for jobs."""

from django.contrib import admin

from .events import refund_decided
from .models import AuditEntry, Order, Product

admin.site.register(Product, list_display=["sku", "name", "price", "stock"], search_fields=["sku", "name"])
admin.site.register(AuditEntry, list_display=["order", "action", "at"])


@admin.register(Order)
class OrderAdmin(admin.ModelAdmin):
    """An order belongs to its jobs. Staff may only set the status of an open one, after settling it by hand."""

    list_display = ["id", "email", "product", "quantity", "total", "status", "refund"]
    list_filter = ["status", "refund"]
    actions = ["approve_refunds", "refuse_refunds"]
    readonly_fields = ["email", "product", "quantity", "total", "reserved", "sold_out", "refund"]
    fields = [*readonly_fields, "status"]

    @admin.action(description="Approve the refunds of the selected orders", permissions=["change"])
    def approve_refunds(self, request, queryset):
        self.decide(request, queryset, approved=True)

    @admin.action(description="Refuse the refunds of the selected orders", permissions=["change"])
    def refuse_refunds(self, request, queryset):
        self.decide(request, queryset, approved=False)

    def decide(self, request, orders, approved):
        """A publication is kept, so one for an order that nobody has asked about would decide a later request."""
        pending = list(orders.filter(refund=Order.Refund.PENDING))
        for order in pending:
            refund_decided.publish(order.pk, approved=approved)
            self.log_change(request, order, f"{'Approved' if approved else 'Refused'} the refund.")
        self.message_user(request, f"Refunds that waited for approval, and have been decided: {len(pending)}.")

    def has_add_permission(self, request):
        return False

    def has_change_permission(self, request, obj=None):
        return super().has_change_permission(request, obj) and (not obj or obj.status in Order.OPEN)

    def has_delete_permission(self, request, obj=None):
        return super().has_delete_permission(request, obj) and (not obj or obj.status in Order.UNPAID)
