"""The order flow, from the checkout form to the gateway's ledger."""

from uuid import uuid4

import pytest
from celery_idem import find_jobs
from django.db import transaction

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
    def buy(quantity=2, token=None):
        token = token or uuid4()
        client.post("/", {"token": token, "email": "buyer@example.com", "product": "MUG", "quantity": quantity})
        return Order.objects.get(token=token)

    return buy


def payments(order):
    return [entry["cents"] for entry in gateway.ledger(order.pk)]


def status(order):
    return Order.objects.get(pk=order.pk).status


def stock():
    return Product.objects.get().stock


def run_for_hours(idem, hours):
    for _ in range(hours):
        idem.drain()
        idem.advance(HOUR)


def test_an_order_is_charged_reserved_and_announced(idem, buy, client, mailoutbox):
    order = buy()
    assert payments(order) == []
    idem.drain()
    assert (payments(order), stock(), status(order)) == ([1900], 1, "completed")
    assert [mail.to for mail in mailoutbox] == [["buyer@example.com"]]
    assert analytics.events(order.pk) == ["purchase"]
    assert AuditEntry.objects.get().order == order
    assert "&lt;b&gt;Mug&lt;/b&gt;: <strong>completed" in client.get(order.get_absolute_url()).text


def test_a_double_click_and_a_second_send_change_nothing(idem, buy, mailoutbox):
    order = buy()
    assert buy(token=order.token) == order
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


def test_a_declined_card_ends_the_order(idem, buy, mailoutbox):
    outside.fail("gateway", "decline")
    order = buy()
    run_for_hours(idem, 2)
    assert (payments(order), stock(), status(order), mailoutbox) == ([], 3, "failed", [])


def test_an_order_without_stock_is_refunded_once(idem, buy, mailoutbox):
    idem.crash(tasks.refund)
    order = buy(quantity=4)
    run_for_hours(idem, 2)
    assert (payments(order), stock(), status(order), mailoutbox) == ([3800, -3800], 3, "failed", [])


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
