"""Celery's own messages on the dashboard."""

import celery
import pytest
from playwright.sync_api import expect

from ..support import ledger
from ..support.tasks import broken, echo
from .test_dashboard import Admin, browser, press  # noqa: F401


@pytest.mark.stores("redis")
def test_the_dashboard_finds_a_celery_message_by_its_id_and_resumes_its_canvas(local, site, browser):  # noqa: F811
    message = celery.chain(broken.si("first"), echo.s()).delay().parent
    local.drain()
    page = Admin(site, browser).log_in("operator")
    page.goto("list/?task=celery_idem.relay")
    expect(page.locator(".idem tbody tr", has_text="ValueError: first")).to_have_count(1)
    page.get_by_label("Search").fill(message.id)
    press(page, "Filter")
    expect(page.locator(".graph .node.FAILURE:not(.flow)")).to_contain_text("broken")
    ledger.set_flag("mended")
    press(page, "Retry")
    expect(page.locator(".messagelist")).to_contain_text("Retried 1 job.")
    local.drain()
    assert ledger.values("echo") == ["first"]
