"""A workflow's page in the dashboard, used through Chromium."""

import pytest
from playwright.sync_api import expect

from celery_idem.harness import Harness

from ..support import ledger
from ..support.workflows import CardDeclined, charge, paid, refund, ship, start
from .test_dashboard import MARKUP, Admin, browser, post, press  # noqa: F401


@pytest.mark.stores("redis")
def test_an_operator_reads_the_calls_publishes_the_event_and_rewinds(site, browser):  # noqa: F811
    def order():
        charge(1)
        note = paid.wait(MARKUP, timeout=3600)["note"]
        try:
            return ship(note)
        except CardDeclined:
            refund(1)
            raise

    ledger.set_flag("break-ship")
    admin = Admin(site, browser)
    with Harness(site.app, site.engine.store) as local:
        job = start(order)
        local.drain()
        viewer, page = admin.log_in("viewer"), admin.log_in("operator")
        viewer.goto(f"{job.id}/"), page.goto(f"{job.id}/")
        expect(viewer.locator("#why")).to_contain_text(
            f"the event tests.invoice.paid with invoice_id='{MARKUP}', until"
        )
        expect(viewer.locator("#calls td code")).to_contain_text(["charge(value=(hidden))", "paid.wait("])
        expect(viewer.locator("#calls button")).to_have_count(0)
        assert post(viewer, "steer/", id=job.id, confirmed="").status == 403
        assert post(page, "steer/", id=job.id, confirmed="", call="an earlier wait").status == 400
        press(page, "Publish tests.invoice.paid")
        page.fill("[name=arguments]", '{"note": "by hand"}')
        press(page, "Yes, publish")
        expect(page.locator(".messagelist")).to_contain_text("Published the event")
        local.drain()
        ledger.set_flag("break-ship", False)
        page.reload()
        press(page, "Rewind"), press(page, "Yes, rewind")
        expect(page.locator(".messagelist")).to_contain_text("Rewound")
        local.drain()
        assert job.get() == "by hand"
    assert [text.split()[0] for text in admin.log()] == ["Published", "Rewound"]
