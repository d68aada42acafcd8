"""The order flow, from the checkout form to the gateway's ledger."""

import pytest
from celery_idem import find_jobs
from django.db import transaction
from django.db.models import ProtectedError
from django.utils.html import strip_tags

import outside
from outside import analytics, gateway
from shop import tasks
from shop.models import AuditEntry, Order, Product

HOUR = 3600


@pytest.fixture(autouse=True)
def mug(db):
    return Product.objects.create(sku="MUG", name="<b>Mug</b>", price="9.50", stock=3)


@pytest.fixture
def buy(client):
    def buy(quantity=2, form=None):
        data = {"email": "buyer@example.com", "offer": "MUG@9.50", "quantity": quantity}
        return client.post(form or client.get("/").url, data, follow=True).context.get("order")

    return buy


@pytest.fixture
def page(client):
    return lambda order: strip_tags(client.get(order.get_absolute_url()).text)


def payments(order):
    return [entry["cents"] for entry in gateway.ledger(order.pk) if entry["kind"] != "decline"]


def status(order):
    return Order.objects.get(pk=order.pk).status


def stock():
    return Product.objects.get().stock


def run_for_hours(idem, hours):
    for _ in range(hours):
        idem.drain()
        idem.advance(HOUR)


def test_an_order_is_charged_reserved_and_announced(idem, buy, page, mailoutbox):
    order = buy()
    assert payments(order) == []
    idem.drain()
    assert (payments(order), stock(), status(order)) == ([1900], 1, "completed")
    assert [mail.to for mail in mailoutbox] == [["buyer@example.com"]]
    assert analytics.events(order.pk) == ["purchase"]
    assert AuditEntry.objects.get().order == order
    Product.objects.update(price=1)
    assert "2 x &lt;b&gt;Mug&lt;/b&gt; at €9.50" in page(order)
    assert "Completed. You paid €19.00." in page(order)


def test_a_price_that_has_changed_since_the_form_was_shown_is_not_charged(buy):
    Product.objects.update(price=12)
    assert buy() is None
    assert not Order.objects.exists()


def test_a_changed_form_and_a_new_form_are_new_orders(buy, client):
    form = client.get("/").url
    assert len({buy(1, form), buy(2, form), buy(1, form), buy(1)}) == 3


def test_a_double_click_and_a_second_send_change_nothing(idem, buy, client, mailoutbox):
    form = client.get("/").url
    order = buy(form=form)
    assert buy(form=form) == order
    idem.drain()
    assert tasks.order_flow(order.pk).delay().duplicate
    idem.drain()
    assert (payments(order), stock(), len(mailoutbox)) == ([1900], 1, 1)


def test_a_checkout_that_rolls_back_sends_nothing(idem, buy):
    with transaction.atomic():
        buy()
        transaction.set_rollback(True)
    assert idem.drain() == 0


@pytest.mark.parametrize("task", ["charge", "reserve", "complete_order", "track_order", "audit_order"])
def test_a_crash_repeats_no_effect(idem, buy, mailoutbox, task):
    idem.crash(getattr(tasks, task))
    order = buy(quantity=1)
    run_for_hours(idem, 2)
    assert (payments(order), stock(), status(order), len(mailoutbox)) == ([950], 2, "completed", 1)
    assert (analytics.events(order.pk), AuditEntry.objects.count()) == (["purchase"], 1)


def test_reserving_is_safe_to_repeat_without_atomic(buy):
    order = buy(quantity=1)
    tasks.reserve.run(order.pk)
    tasks.reserve.run(order.pk)
    assert stock() == 2


def test_a_lost_answer_from_the_gateway_charges_once(idem, buy):
    outside.fail("gateway", "down", "timeout")
    order = buy()
    run_for_hours(idem, 3)
    assert [(entry["cents"], entry["requests"]) for entry in gateway.ledger(order.pk)] == [(1900, 2)]
    assert status(order) == "completed"


def test_the_gateway_repeats_its_first_answer_to_a_key():
    charge_id = gateway.charge(1, 950, "paid")
    outside.fail("gateway", "decline", "decline")
    assert gateway.charge(1, 950, "paid") == charge_id
    for _ in range(2):
        with pytest.raises(gateway.CardDeclined):
            gateway.charge(2, 950, "declined")


def test_a_declined_card_ends_the_order(idem, buy, page, mailoutbox):
    outside.fail("gateway", "decline")
    order = buy()
    run_for_hours(idem, 2)
    assert (payments(order), stock(), mailoutbox) == ([], 3, [])
    assert "Declined. Your card was not charged." in page(order)


def test_an_order_without_stock_is_refunded_once(idem, buy, page, mailoutbox):
    idem.crash(tasks.refund)
    order = buy(quantity=4)
    run_for_hours(idem, 2)
    assert (payments(order), stock(), mailoutbox) == ([3800, -3800], 3, [])
    assert "Sold out and refunded. We have paid €38.00 back." in page(order)


@pytest.mark.parametrize(
    ("quantity", "paid", "outcome"), [(1, [950], "Completed."), (4, [3800, -3800], "Sold out and refunded.")]
)
def test_a_payment_that_never_gets_an_answer_is_unresolved_until_a_retry(idem, buy, page, quantity, paid, outcome):
    outside.fail("gateway", "timeout", *["down"] * 24)
    order = buy(quantity)
    run_for_hours(idem, 26)
    assert payments(order) == paid[:1]
    assert "Unresolved. Your card may have been charged" in page(order)
    assert "refund" not in page(order)
    assert find_jobs(task=tasks.charge, state="FAILURE").retry() == 1
    idem.drain()
    assert payments(order) == paid
    assert outcome in page(order)


def test_a_refund_is_not_reported_before_the_gateway_confirms_it(idem, buy, page):
    tasks.refund.pause()
    order = buy(quantity=4)
    idem.drain()
    assert "In progress." in page(order)
    outside.fail("gateway", *["down"] * 25)
    tasks.refund.resume()
    run_for_hours(idem, 26)
    assert payments(order) == [3800]
    assert "no confirmation of your refund" in page(order)


def test_an_order_that_staff_cancel_is_not_called_sold_out(idem, buy, page):
    tasks.reserve.pause()
    order = buy()
    idem.drain()
    find_jobs(task=tasks.reserve).revoke()
    idem.drain()
    assert payments(order) == [1900, -1900]
    assert "Cancelled and refunded." in page(order)


def test_an_order_whose_charge_is_revoked_does_not_stay_in_progress(idem, buy):
    outside.fail("gateway", "timeout")
    order = buy()
    idem.drain()
    find_jobs(task=tasks.charge).revoke()
    idem.drain()
    assert (payments(order), status(order)) == ([1900], "unresolved")


@pytest.mark.parametrize("state", ["placed", "unresolved", "completed"])
def test_an_order_that_may_hold_money_cannot_be_deleted(buy, admin_client, state):
    order = buy()
    Order.objects.update(status=state)
    admin_client.post(f"/admin/shop/order/{order.pk}/delete/", {"post": "yes"})
    admin_client.post("/admin/shop/order/", {"action": "delete_selected", "_selected_action": order.pk, "post": "yes"})
    with pytest.raises(ProtectedError), transaction.atomic():
        Order.objects.all().delete()
    assert status(order) == state


def test_staff_may_settle_only_an_open_order_and_then_delete_it(buy, admin_client):
    order = buy()
    for before, after in [("completed", "completed"), ("unresolved", "refunded")]:
        Order.objects.update(status=before)
        admin_client.post(f"/admin/shop/order/{order.pk}/change/", {"status": "refunded"})
        assert status(order) == after
    admin_client.post(f"/admin/shop/order/{order.pk}/delete/", {"post": "yes"})
    assert not Order.objects.exists()


def test_a_refunded_order_that_is_sent_again_is_charged_again(idem, buy):
    order = buy(quantity=4)
    idem.drain()
    Product.objects.update(stock=4)
    tasks.order_flow(order.pk).delay()
    idem.drain()
    assert (payments(order), stock(), status(order)) == ([3800, -3800, 3800], 0, "completed")


def test_an_email_that_fails_for_good_refunds_nothing(idem, buy, settings):
    settings.EMAIL_BACKEND = "no.such.Backend"
    order = buy()
    run_for_hours(idem, 26)
    assert [job.name for job in find_jobs(state="FAILURE")] == [tasks.send_confirmation.name]
    assert (payments(order), status(order), analytics.events(order.pk)) == ([1900], "completed", ["purchase"])


def test_a_429_from_analytics_uses_no_attempt_and_holds_nothing_up(idem, buy, mailoutbox):
    outside.fail("analytics", *["busy"] * 12)  # The task has 10 attempts.
    order = buy()
    idem.drain()
    assert (status(order), len(mailoutbox), analytics.events(order.pk)) == ("completed", 1, [])
    run_for_hours(idem, 13)
    assert analytics.events(order.pk) == ["purchase"]


def test_analytics_gets_no_burst(idem):
    tasks.track_order.delay_many((number,) for number in range(30))
    assert 0 < idem.drain() < 30
