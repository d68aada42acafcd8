"""The example shop in Chromium, on a real server and worker."""

import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from uuid import uuid4

import pytest
from playwright.sync_api import expect, sync_playwright

from ..support import ledger, servers
from .test_example import EXAMPLE, environment

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
SET_UP = """
from django.core.management import call_command
call_command("migrate", verbosity=0)
User.objects.create_superuser("staff", password="staff")
Product.objects.create(sku="MUG", name="Mug", price="9.50", stock=100)
Product.objects.create(sku="URN", name="Urn", price="80.00", stock=0)
from config import celery_app
with celery_app.connection_for_write() as broker:  # SQLite's broker cannot create these from two processes at once.
    for queue in ("critical", "celery", "low"):
        celery_app.amqp.queues[queue](broker.default_channel).declare()
"""


class Shop:
    def __init__(self, folder):
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = free.getsockname()
        self.url = "http://{}:{}".format(*self.address)

    def start(self, *args):
        env = environment(SHOP_DATA=str(self.folder), SHOP_REDIS="", TMPDIR=str(self.folder))
        return subprocess.Popen([sys.executable, *args], cwd=EXAMPLE, env=env, start_new_session=True)

    def is_up(self):
        with socket.socket() as probe:
            return probe.connect_ex(self.address) == 0

    def connect(self):
        return closing(sqlite3.connect(self.folder / "shop.sqlite3", timeout=20, isolation_level=None))

    def count(self, table, email):
        with self.connect() as database:
            return database.execute(f"SELECT count(*) FROM {table} WHERE email = ?", [email]).fetchone()[0]

    def payments(self, email):
        with self.connect() as database:
            database.execute("ATTACH ? AS outside", [str(self.folder / "outside.sqlite3")])
            sql = "SELECT l.cents FROM ledger l JOIN shop_order o ON o.id = order_id WHERE email = ? ORDER BY l.id"
            return [cents for (cents,) in database.execute(sql, [email])]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("shop"))
    assert shop.start("manage.py", "shell", "-c", SET_UP).wait() == 0
    processes = [
        shop.start("manage.py", "runserver", "--noreload", str(shop.address[1])),
        shop.start("-m", "celery", "-A", "config", "worker", "--queues=critical,celery,low", "--concurrency=1"),
    ]
    try:
        ledger.until(shop.is_up, 90)
        yield shop
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture
def email():
    return f"{uuid4().hex}@example.com"


@pytest.fixture
def cache():
    """Whether the browser has its back/forward cache."""
    return False


@pytest.fixture
def page(shop, cache):
    path = shutil.which("chromium") or servers.missing("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path,
            args=[*QUIET, "--disable-gpu", "--no-first-run"],
            ignore_default_args=["--disable-back-forward-cache"] if cache else [],
        )
        page = browser.new_page(base_url=shop.url)
        if not cache:
            page.route("**", lambda route: route.continue_())  # This turns off the HTTP cache too.
        yield page


def fill_in(page, email, product):
    page.goto("/")
    page.get_by_label("Email").fill(email)
    page.get_by_label("Product").select_option(label=product)


def pay(page, outcome):
    page.get_by_role("button", name="Pay").click()
    expect(page.get_by_role("status")).to_contain_text(outcome, timeout=60_000)


def double_click(page, name):
    """The second click comes when the server has handled the first, and its answer has not yet reached the page."""
    box = page.get_by_role("button", name=name).bounding_box()
    network = page.context.new_cdp_session(page)
    network.send("Fetch.enable", {"patterns": [{"urlPattern": page.url, "requestStage": "Response"}]})
    answers = []

    def on_answer(answer):
        answers.append(answer)
        if len(answers) == 1:
            page.mouse.click(box["x"] + 5, box["y"] + 5)
        else:
            network.send("Fetch.continueRequest", {"requestId": answer["requestId"]})

    network.on("Fetch.requestPaused", on_answer)
    with page.expect_event("load"):
        page.mouse.click(box["x"] + 5, box["y"] + 5)
    assert len(answers) == 2


@pytest.mark.parametrize("cache", [True, False])
def test_back_and_submit_charges_only_for_a_different_purchase(shop, page, email, cache):
    def back_and_pay(change, outcome):
        # Playwright loses track of a page that comes out of the cache, so the page submits itself when it is shown.
        page.evaluate("change => { sessionStorage.change = change; history.back() }", change)
        page.wait_for_url("**/orders/**" + ("/" if change else "?repeated"))
        expect(page.get_by_role("status")).to_contain_text(outcome, timeout=60_000)
        assert page.evaluate("sessionStorage.kept") == str(cache).lower()

    page.add_init_script("""addEventListener("pageshow", ({persisted}) => setTimeout(() => {
        const form = document.forms[0];
        if (!form?.quantity || !("change" in sessionStorage)) return;
        sessionStorage.kept = persisted;
        form.quantity.value = sessionStorage.change || form.quantity.value;
        form.requestSubmit();
    }))""")
    fill_in(page, email, "Mug, €9.50")
    pay(page, "You paid €9.50")
    back_and_pay("", "You paid €9.50")
    expect(page.get_by_text("You had already placed this order")).to_be_visible()
    back_and_pay("3", "You paid €28.50")
    assert shop.payments(email) == [950, 2850]


def test_a_double_click_on_a_sold_out_product_is_one_charge_and_one_refund(shop, page, email):
    fill_in(page, email, "Urn, €80.00")
    double_click(page, "Pay")
    expect(page.get_by_role("status")).to_contain_text("Sold out and refunded", timeout=60_000)
    assert (shop.count("shop_order", email), shop.payments(email)) == (1, [8000, -8000])


def test_a_double_click_imports_a_file_once(shop, page, email):
    page.goto("/imports/")
    page.get_by_label("Username").fill("staff")
    page.get_by_label("Password:").fill("staff")
    page.get_by_role("button", name="Log in").click()
    page.get_by_label("File").set_input_files(EXAMPLE / "products.csv")
    page.get_by_label("Email").fill(email)
    double_click(page, "Import")
    expect(page.get_by_text("Imported 4 of 4 rows.")).to_be_visible(timeout=60_000)
    assert shop.count("shop_upload", email) == 1
