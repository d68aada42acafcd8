"""The shop's pages, and the admin, which also shows the jobs."""

from django.contrib import admin
from django.urls import path

from shop import views

urlpatterns = [
    path("", views.new_form, {"view": "checkout"}, name="new-checkout"),
    path("checkout/<uuid:form_id>/", views.checkout, name="checkout"),
    path("orders/<uuid:token>/", views.order_detail, name="order"),
    path("orders/<uuid:token>/refund/", views.ask_for_refund, name="refund"),
    path("webhooks/transfer/", views.transfer_webhook),
    path("imports/", views.new_form, {"view": "upload"}, name="new-upload"),
    path("imports/new/<uuid:form_id>/", views.upload_products, name="upload"),
    path("imports/<int:pk>/", views.upload_detail, name="upload-detail"),
    path("admin/", admin.site.urls),
]
