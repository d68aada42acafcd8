"""The dashboard, served by a real Django site and used through Chromium."""

import re
import shutil
import sqlite3
from contextlib import closing
from uuid import UUID

import pytest
from playwright.sync_api import expect, sync_playwright

from celery_idem import Batch, chain, find_jobs, group

from ..chaos.services import Redis
from ..support import incident, ledger, servers
from ..support.incident import charge, log_in, wire
from ..support.tasks import add, broken, echo

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "<img src=x onerror=document.title=1>"
expect.set_options(timeout=30_000)


@pytest.fixture
def browser(monkeypatch):
    path = shutil.which("chromium") or servers.missing("chromium is not on PATH")
    # Playwright keeps an event loop running in this thread, which Django takes for async code.
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*QUIET, "--disable-gpu", "--no-first-run"])


class Admin:
    def __init__(self, site, browser, **env):
        self.site, self.browser = site, browser
        site.conf["imports"] = ["tests.support.tasks", "tests.support.incident", "tests.support.orders"]
        self.server = site.start(
            "-m", "tests.support.admin_site", env={"DJANGO_SETTINGS_MODULE": "tests.support.admin_site", **env}
        )
        port = site.folder / "port"
        ledger.until(lambda: (port.exists() and port.read_text()) or self.server.poll() is not None, 90)
        self.root = f"http://127.0.0.1:{port.read_text()}"

    def log_in(self, user, **options):
        page = self.browser.new_page(base_url=f"{self.root}/admin/celery_idem/job/", **options)
        page.set_default_timeout(60_000)
        page.goto("/admin/")
        page.fill("[name=username]", user)
        page.fill("[name=password]", user)
        page.get_by_role("button", name="Log in").click()
        page.wait_for_url("**/admin/")
        return page

    def log(self):
        with closing(sqlite3.connect(self.site.folder / "users.sqlite3")) as database:
            return [text for (text,) in database.execute("SELECT change_message FROM django_admin_log ORDER BY id")]


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def post(page, path, **form):
    token = next(cookie["value"] for cookie in page.context.cookies() if cookie["name"] == "csrftoken")
    return page.request.post(path, form={"csrfmiddlewaretoken": token, **form}, max_redirects=0)


@pytest.mark.timeout(400)
def test_the_person_on_call_finds_the_cause_pauses_and_retries_4000_jobs(site, browser):
    incident.happen(site)
    site.worker(wait=False)
    admin = Admin(site, browser)
    page = admin.log_in("operator")
    hosts = set()
    page.on("request", lambda request: hosts.add("/".join(request.url.split("/")[:3])))

    page.get_by_role("link", name="Jobs", exact=True).click()
    worst = page.locator("#causes tbody tr").first
    expect(worst).to_contain_text(re.compile(rf"4,000\s+Failure\s+pay.charge\s+GatewayDown: {incident.CAUSE}"))
    worst.get_by_role("link").click()
    press(page, "Pause pay.charge")
    page.get_by_label("All 4,000 jobs").check()
    press(page, "Retry")
    expect(page.get_by_role("heading", name="Retry all 4,000 jobs?")).to_be_visible()
    assert find_jobs(charge, "FAILURE").count() == incident.ORDERS
    press(page, "Yes, retry")
    expect(page.locator(".messagelist")).to_contain_text("Retried 4,000 jobs.", timeout=90_000)
    incident.assert_held()

    ledger.set_flag("renewed")
    page.goto("./")
    page.locator(".notice", has_text="pay.charge is paused").get_by_role("button", name="Resume").click()
    incident.assert_mended()
    expect(page.locator(".tile.SUCCESS b")).to_have_text("4,000")  # Nobody has reloaded the page.
    log = admin.log()
    assert (log[0], log[-1]) == ("Paused pay.charge", "Resumed pay.charge")
    assert log[1].endswith(" jobs: task=pay.charge, state=FAILURE, error=GatewayDown")
    assert hosts == {admin.root}


@pytest.mark.stores("redis")
def test_it_is_closed_by_default_and_acts_only_on_a_post_by_someone_who_may(local, site, browser):
    job = broken.delay("a")
    local.drain()
    admin = Admin(site, browser)
    pages, retry = ("./", "list/", f"{job.id}/"), {"action": "retry", "id": job.id}

    stranger = browser.new_page(base_url=f"{admin.root}/admin/celery_idem/job/")
    assert all("/admin/login/" in stranger.request.get(path).url for path in pages)
    for user in ("clerk", "actor", "viewer"):
        page = admin.log_in(user)
        assert {page.request.get(path).status for path in pages} == {200 if user == "viewer" else 403}
        assert post(page, "act/", **retry).status == post(page, "pause/", pause=broken.name).status == 403
    for path in pages:
        page.goto(path)
        assert not page.locator(".idem form[method=post] button").count()

    page = admin.log_in("operator")
    for path in ("act/", "pause/"):
        assert "Nothing was done" in page.request.get(path, params={**retry, "pause": broken.name}).text()
    assert page.request.post("act/", form=retry).status == 403  # Without its CSRF token.
    for action in ("revoke", "forget", "resolve"):
        assert f"Yes, {action}" in post(page, "act/", action=action, id=job.id).text()
    for path in ("list/?state=DONE", "list/?before=1", "list/?since=-1", "list/?task=%00"):
        assert page.request.get(path).status == 400
    assert page.request.get("no-such-job/").status == 404
    assert post(page, "act/", action="get", id=job.id).status == post(page, "pause/", pause="typo").status == 400
    assert post(page, "act/", action="resolve", id=job.id, confirmed="", result="{").status == 400
    assert post(page, "act/", action="forget", confirmed="").status == 302  # Nothing was selected.
    assert (job.state, admin.log()) == ("FAILURE", [])

    assert post(page, "act/", **retry, next="//elsewhere.invalid/").headers["location"] == "/admin/celery_idem/job/"
    assert (job.state, admin.log()) == ("PENDING", [f"Retried job {job.id}"])


@pytest.mark.stores("sqlite")
def test_an_action_is_not_locked_out_by_atomic_requests(local, site, browser):
    job = echo.delay(1)
    page = Admin(site, browser).log_in("operator")
    assert post(page, "act/", action="revoke", id=job.id, confirmed="").status == 302
    assert job.state == "REVOKED"


@pytest.mark.stores("redis")
@pytest.mark.parametrize(("lease", "message"), [(30, "The Redis store is not available"), (0, "must be seconds")])
def test_it_says_so_when_the_store_is_away_or_set_up_wrongly(site, browser, tmp_path, lease, message):
    site.configure({"store": f"unix://{tmp_path}/nobody.sock", "lease": lease})
    page = Admin(site, browser).log_in("operator")
    assert page.goto("./").status == 503
    expect(page.get_by_role("alert")).to_contain_text(message)


@pytest.mark.stores("postgres")
def test_pages_show_jobs_flows_and_batches_as_text_and_their_buttons_work(local, site, browser):
    refused = log_in.delay(MARKUP, "hunter2")
    log_in.delay(MARKUP, "hunter2")
    flow = chain(add.si(1, 2), group(echo.si("a"), broken.si("b")), echo.si("last")).delay()
    with Batch(key="rows") as batch:
        batch.add(charge.si(n) for n in range(230))
        batch.add(echo.si(n) for n in range(20))
    local.crash(wire)
    unknown = wire.delay(5)
    local.drain()
    admin = Admin(site, browser, IDEM_TEST_PATIENCE="0")
    page = admin.log_in("operator")

    for path in ("./", "list/?task=pay.log_in", f"{refused.id}/"):
        page.goto(path)
        expect(page.locator(".idem")).to_contain_text(f"{MARKUP} cannot log in with ********")
        assert "hunter2" not in page.content()
        assert not page.locator(".idem img").count()
    expect(page.locator("dt:text('Ended') + dd")).to_contain_text("JST")
    expect(page.locator("#attempts pre")).to_contain_text("in log_in")
    expect(page.locator("dt:text('Duplicates absorbed') + dd")).to_have_text("1")
    press(page, "Forget")
    press(page, "Yes, forget")
    expect(page.locator(".messagelist")).to_contain_text("Forgot 1 job.")

    page.get_by_label("Search").fill(str(UUID(flow.id)))
    press(page, "Filter")
    expect(page.locator(".graph .node:not(.flow)")).to_have_class(
        ["node SUCCESS", "node SUCCESS", "node FAILURE", "node UNSENT"]
    )
    page.locator(".graph .node.FAILURE:not(.flow) a").click()
    press(page, "Resolve")
    page.get_by_label("Result").fill("by hand")
    press(page, "Yes, resolve")
    expect(page.get_by_role("alert")).to_contain_text("must be JSON")
    expect(page.get_by_label("Result")).to_have_value("by hand")
    page.get_by_label("Result").fill('{"by": "hand"}')
    press(page, "Yes, resolve")
    expect(page.locator("dt:text('Result') + dd")).to_have_text("{'by': 'hand'}")
    local.drain()
    assert flow.get() == "last"

    page.goto(f"{unknown.id}/")
    press(page, "Retry")
    expect(page.locator(".effect")).to_contain_text("It may have had its effect")
    assert unknown.state == "FAILURE"

    page.goto(f"{batch.job.id}/")
    expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "20")
    expect(page.locator("#members tbody tr", has_text="GatewayDown")).to_have_count(50)
    page.get_by_role("link", name="More members").click()
    expect(page.locator("#members tbody tr").first).to_contain_text("order_id=50")

    page.goto("list/?task=pay.charge&state=FAILURE")
    page.get_by_role("link", name="Older jobs").click()
    page.wait_for_url("**before=**")
    page.get_by_label("Select all on this page").check()
    press(page, "Revoke")
    expect(page.get_by_role("heading", name="Revoke 50 jobs?")).to_be_visible()
    expect(page.locator("#picked tbody tr")).to_have_count(50)
    press(page, "Yes, revoke")
    expect(page.locator(".messagelist")).to_contain_text("Revoked 50 jobs.")
    # From the second page too, "all" is the whole filter. With no patience it takes a request for each 100.
    page.get_by_label("All 180 jobs").check()
    press(page, "Retry")
    press(page, "Yes, retry")
    expect(page.locator(".messagelist")).to_contain_text("Retried 180 jobs.")
    assert [find_jobs(charge, state).count() for state in ("REVOKED", "PENDING")] == [50, 180]
    assert [entry.split(":")[0] for entry in admin.log()[-3:-1]] == ["Retried 100 jobs", "Retried 80 jobs"]

    page.goto("./")
    admin.server.kill()
    expect(page.locator("#stale")).to_be_visible()


@pytest.mark.stores("redis")
def test_it_says_when_redis_keeps_no_log(site, browser):
    with Redis() as server:
        site.configure({"store": server.url})
        page = Admin(site, browser).log_in("operator")
        page.goto("./")
        expect(page.locator(".notice.RETRY:visible")).to_contain_text("keeps no append-only log")
