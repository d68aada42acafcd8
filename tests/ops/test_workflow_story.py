"""What the command line shows of a workflow, and what an operator can do to one there."""

import pytest

from celery_idem import find_jobs, remember, sleep

from ..support import ledger
from ..support.faults import DAY
from ..support.incident import log_in
from ..support.workflows import CardDeclined, charge, collect, notify, paid, ran, refund, ship, start

pytestmark = pytest.mark.stores("memory")


def test_show_gives_the_calls_in_order_and_the_wait_which_an_operator_can_end(local, cli):
    ledger.set_flag("break-charge")
    job = collect.delay(42)
    local.drain(), local.advance(DAY + 1), local.drain()
    shown = cli("show", job.id, "--json")
    assert [(call["call"].rpartition(".")[2], call["state"]) for call in shown["workflow"]["calls"]] == [
        ("wait(invoice_id=42)", "SUCCESS"),
        ("charge(value=42)", "FAILURE"),
        ("remind(value=42, extra=1)", "SUCCESS"),
        ("wait(invoice_id=42)", "PENDING"),
    ]
    text = cli("show", job.id)
    assert "It waits for the event tests.invoice.paid with invoice_id=42, until" in text
    assert "(in 47 h)" in text and "timed out" in text and "CardDeclined: charge (handled)" in text
    for wrong in ("[1]", "{", '{"invoice_id": 1}'):
        assert "arguments" in cli("publish", job.id, "--yes", "--arguments", wrong, status=1)
    cli("publish", job.id, "--arguments", '{"cents": 900}', input="y")
    local.drain()
    assert job.get() == "paid" and "'cents': 900" in cli("show", job.id)
    assert "does not wait" in cli("publish", job.id, "--yes", status=1)


def test_an_operator_hears_that_an_equal_publication_has_changed_nothing(local, cli):
    paid.publish(1)
    job = start(lambda: [paid.wait(1), paid.wait(1)])
    local.drain()
    assert "still waits" in cli("publish", job.id, "--yes")


def test_secrets_stay_off_a_workflows_page(local, cli):
    def api_token():
        return "hunter2-remembered"

    def main():
        remember(api_token), paid.wait(1), sleep(0)
        try:
            charge(1)
        except CardDeclined:
            log_in("ann", password="hunter2-step")

    ledger.set_flag("break-charge")
    paid.publish(1, secret="hunter2-published")
    job = start(main)
    for _ in range(30):
        local.drain(), local.advance(DAY)
        if job.ready():
            break
    text = cli("show", job.id) + cli("list")
    assert job.failed() and "api_token" in text and "hunter2" not in text


def test_a_retry_of_all_failures_skips_a_workflow_that_needs_a_rewind(local, cli):
    def order():
        try:
            ship(1)
        except CardDeclined:
            refund(1)
            raise

    ledger.set_flag("break-ship"), ledger.set_flag("break-notify")
    refunded, other = start(order), start(lambda: notify(1), "other")
    local.drain()
    ledger.set_flag("break-ship", False), ledger.set_flag("break-notify", False)
    find_jobs(state="FAILURE").retry(), find_jobs(state="REVOKED").retry(), local.drain()
    assert (refunded.state, other.state, ran().count("ship")) == ("FAILURE", "SUCCESS", 1)
    assert "rewind" in cli("retry", refunded.id, status=1) and "rewind" in cli("show", refunded.id)
    cli("retry", "--state", "FAILURE", "--rewind", status=2)
    cli("retry", refunded.id, "--rewind", input="y")
    local.drain()
    assert refunded.successful()
