"""Support and the person on call at the dashboard, in Chromium: an order's story, permissions, and refreshing."""

import pytest
from playwright.sync_api import expect

from celery_idem import chain, find_jobs

from ..support import ledger
from ..support.incident import log_in
from ..support.orders import order, pay, ship
from ..support.tasks import echo
from .test_dashboard import Admin, browser, press  # noqa: F401

PHONE = {"width": 375, "height": 700}


def search(page, text):
    page.goto("./")
    page.get_by_label("Search").fill(text)
    press(page, "Find jobs")


@pytest.mark.stores("postgres", "mariadb", "redis")
def test_support_tells_an_orders_story_and_an_operator_mends_it(local, site, browser):  # noqa: F811
    refunded = order(4711).delay()
    order(47110).delay(), chain(log_in.si("ann", "hunter2")).delay()
    local.drain()
    local.crash(pay)
    stuck = chain(pay.si(5), ship.si(5)).delay()
    local.drain()
    admin = Admin(site, browser, IDEM_TEST_PATIENCE="0")  # So a search takes a request for each job that it reads.

    page = admin.log_in("viewer")
    search(page, "order_id=4711")
    expect(page.locator("#timeline li")).to_have_count(8)
    expect(page.locator("#timeline")).to_contain_text("Sent to undo order.pay")
    expect(page.locator(".lines tr", has_text="order.pay")).to_contain_text("Undone")
    assert "47110" not in page.locator(".idem").inner_text()
    for path in ("./", "list/", *(f"{job.id}/" for job in find_jobs())):
        text = page.request.get(path).text()
        assert [data for data in ("for Ann", "nothing is left", "cannot log in", "Traceback") if data in text] == []
    page.locator("#timeline").get_by_role("link", name="order.pay").first.click()
    expect(page.locator("dt:text('Undone by') + dd")).to_contain_text("order.refund")
    page.locator("dt:text('Sent by') + dd a").click()
    page.wait_for_url(f"**/{refunded.id}/")

    page = admin.log_in("operator")
    search(page, refunded.id[:8])
    page.wait_for_url(f"**/{refunded.id}/")
    press(page, "Retry")
    expect(page.locator(".effect li").first).to_contain_text("order.pay order_id=4711, note='for Ann' It was undone")
    page.context.clear_cookies(name="sessionid")
    press(page, "Yes, retry")
    page.fill("[name=username]", "operator")
    page.fill("[name=password]", "operator")
    press(page, "Log in")
    expect(page.locator(".messagelist")).to_contain_text("Nothing was done")
    assert refunded.state == "FAILURE"
    press(page, "Retry")
    press(page, "Yes, retry")
    expect(page.locator(".messagelist")).to_contain_text("Retried 1 job. 1 job will run, and 2 more after that.")

    page.goto(f"{stuck.id}/")
    expect(page.locator(".top button")).to_have_text(["Revoke", "Forget"])
    page.locator("#why a").click()
    press(page, "Resolve")
    expect(page.locator(".effect")).to_contain_text("order.ship order_id=5")
    press(page, "Yes, resolve")
    expect(page.locator(".messagelist")).to_contain_text("Resolved 1 job.")
    local.drain()
    assert ledger.values("shipped") == [5]

    waiting = echo.apply_async([1], countdown=9999)
    echo.pause()
    page.goto(f"{waiting.id}/")
    press(page, f"Resume {echo.name}")
    press(page, "Run now")
    expect(page.locator(".messagelist")).to_contain_text("Retried 1 job.")
    assert local.drain() == 1


@pytest.mark.stores("redis")
def test_the_overview_refreshes_under_focus_and_scroll_and_says_when_it_does_not(local, site, browser):  # noqa: F811
    echo.delay(0)
    page = Admin(site, browser).log_in("operator", viewport=PHONE)
    page.clock.install()
    page.goto("./")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    link, table, pending = page.locator("#tasks td a").first, page.locator("#tasks"), page.locator(".tile.PENDING b")
    page.keyboard.press("Tab")
    link.focus()
    table.evaluate("box => box.scrollTo(200, 0)")
    echo.delay(1)
    page.clock.fast_forward(5000)
    expect(pending).to_have_text("2")
    expect(link).to_be_focused()
    assert table.evaluate("box => box.scrollLeft") == 200

    link.select_text()
    echo.delay(2)
    page.clock.fast_forward(5000)
    expect(page.locator("#held")).to_be_visible()
    expect(pending).to_have_text("2")
    page.evaluate("getSelection().removeAllRanges()")
    page.clock.fast_forward(5000)
    expect(pending).to_have_text("3")
    expect(page.locator("#held")).to_be_hidden()
