"""Progress and debouncing where an operator looks: the dashboard, `idem show` and `idem watch`."""

import pytest
from playwright.sync_api import expect

from celery_idem import Snooze, current_job, idempotent_task
from celery_idem.harness import Harness

from ..ops.conftest import cli  # noqa: F401
from .test_dashboard import Admin, browser  # noqa: F401


@idempotent_task
def export(total):
    current_job().checkpoint(done=1500, total=total)
    raise Snooze(3600)


@idempotent_task(key="page", debounce=200, max_delay=950)
def reindex(page, edit):
    pass


@pytest.mark.stores("memory")
def test_a_debounced_job_says_why_it_waits_and_for_how_long_at_most(local, cli):  # noqa: F811
    for edit in range(2):
        job = reindex.delay("home", edit)
        local.advance(50)
    assert "waits for its calls to stop. It is due in 2 min, and in 14 min at the latest" in cli("show", job.id)


@pytest.mark.stores("memory")
def test_the_command_line_draws_a_bar(local, cli):  # noqa: F811
    known, unknown = export.delay(3000), export.delay(None)
    local.drain()
    assert f"[{'#' * 15}{'.' * 15}] 1,500 of 3,000" in cli("show", known.id)
    assert "1,500 done" in cli("show", unknown.id)
    assert "1500/3000" in cli("watch", known.id, "--timeout=0", status=1)
    assert "1500/?" in cli("watch", unknown.id, "--timeout=0", status=1)
    line = cli("watch", known.id, "--timeout=0", "--json", status=1)
    assert line == {"id": known.id, "state": "RETRY", "done": 1500, "total": 3000}


@pytest.mark.stores("redis")
def test_the_dashboard_draws_a_bar_in_the_list_and_on_the_jobs_page(site, browser):  # noqa: F811
    page = Admin(site, browser).log_in("viewer")
    with Harness(site.app, site.engine.store) as local:
        job = export.delay(3000)
        local.drain()
    for path in ("list/", f"{job.id}/"):
        page.goto(path)
        expect(page.locator(".task-progress")).to_have_text("1,500 of 3,000")
        assert page.get_by_role("progressbar").evaluate("bar => bar.position") == 0.5
