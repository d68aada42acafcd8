"""Paying by bank transfer, and refunds that need an approval."""

from datetime import timedelta

import pytest
from celery_idem import find_jobs
from django.contrib.auth.models import Permission
from django.utils.html import strip_tags

from outside import gateway
from shop.models import Order, Product

DAY = timedelta(days=1)


@pytest.fixture
def buy(client, idem):
    Product.objects.create(sku="MUG", name="Mug", price="9.50", stock=50)

    def buy(quantity=2, method="transfer"):
        data = {"email": "buyer@example.com", "offer": "MUG@9.50", "quantity": quantity, "method": method}
        return client.post(client.get("/").url, data, follow=True).context["order"]

    return buy


@pytest.fixture
def page(client, idem):
    def page(order):
        idem.drain()
        return strip_tags(client.get(order.get_absolute_url()).text)

    return page


def payments(order):
    return [entry["cents"] for entry in gateway.ledger(order.pk)]


@pytest.mark.parametrize("early", [False, True])
def test_a_transfer_completes_the_order_however_often_its_webhook_comes(buy, page, early):
    order = buy()
    if not early:
        assert "Awaiting your transfer" in page(order)
    gateway.transfer(order.pk, 1900, deliveries=3)
    assert "Completed" in page(order)
    assert (payments(order), Product.objects.get().stock) == ([1900], 48)


def test_an_unpaid_order_expires_and_a_late_transfer_goes_back(idem, buy, page):
    order = buy()
    idem.drain()
    idem.advance(4 * DAY)
    assert "Expired" in page(order)
    gateway.transfer(order.pk, 1900)
    assert "Expired" in page(order)
    assert (payments(order), Product.objects.get().stock) == ([1900, -1900], 50)


@pytest.mark.parametrize(("amounts", "end", "kept"), [([100], "Expired", 0), ([1900, 1900], "Completed", 1900)])
def test_a_wrong_or_second_transfer_goes_back(buy, page, amounts, end, kept):
    order = buy()
    for cents in amounts:
        gateway.transfer(order.pk, cents)
    assert end in page(order)
    assert sum(payments(order)) == kept


def test_a_transfer_for_what_is_sold_out_is_refunded(buy, page):
    order = buy(60)
    gateway.transfer(order.pk, order.cents)
    assert "Sold out and refunded" in page(order)
    Product.objects.update(stock=100)
    find_jobs(state="FAILURE").retry()
    assert "Sold out and refunded" in page(order)
    assert payments(order) == [order.cents, -order.cents]


def test_a_webhook_without_the_gateways_signature_is_refused(client, buy, page):
    order = buy()
    body = {"order_id": order.pk, "charge_id": 1, "cents": 1900}
    assert client.post("/webhooks/transfer/", body, "application/json", headers={"Signature": "é"}).status_code == 403
    assert "Awaiting your transfer" in page(order)


def test_a_small_refund_is_paid_at_once_and_only_once(client, buy, page):
    order = buy(method="card")
    client.post(f"{order.get_absolute_url()}refund/")  # Too early: nothing has been paid.
    assert "Completed" in page(order)
    for _ in range(2):
        client.post(f"{order.get_absolute_url()}refund/")
    assert "refunded" in page(order)
    assert payments(order) == [1900, -1900]


@pytest.mark.parametrize(("action", "end", "kept"), [("approve", "refunded", 0), ("refuse", "was refused", 19000)])
def test_a_large_refund_waits_for_the_first_decision_in_the_admin(
    idem, client, admin_client, admin_user, django_user_model, buy, page, action, end, kept
):
    def decide(who, action):
        who.post("/admin/shop/order/", {"action": f"{action}_refunds", "_selected_action": order.pk})

    order = buy(20, "card")
    idem.drain()
    decide(admin_client, "approve")  # Nobody has asked yet, so this must not count later.
    client.post(f"{order.get_absolute_url()}refund/")
    idem.drain()
    viewer = django_user_model.objects.create(username="viewer", is_staff=True)
    viewer.user_permissions.add(Permission.objects.get(codename="view_order"))
    client.force_login(viewer)
    decide(client, "approve")
    idem.advance(30 * DAY)
    admin_client.force_login(admin_user)  # The session has expired meanwhile.
    assert "waits for approval" in page(order)
    assert Order.objects.get().refund == "pending"
    decide(admin_client, action), decide(admin_client, "approve")
    assert end in page(order)
    assert sum(payments(order)) == kept
