"""What the demo does and prints. Start it with demo.py."""

import json
import subprocess
import sys
import time
from pathlib import Path

from celery_idem import find_jobs, get_job
from django.conf import settings
from django.contrib.auth.models import User
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.management import call_command
from django.test import Client
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

import outside
from config import celery_app
from outside import analytics, gateway
from shop.models import AuditEntry, Order, Product, Upload
from shop.one_big_job import process_order
from shop.workflows import collect_transfer

BASKETS = [("MUG", 1), ("MUG", 2), ("TEA", 3), ("TEA", 1), ("URN", 1)]
PATIENCE = 120

console = Console(markup=False, highlight=False, emoji=False)
browser = Client(SERVER_NAME="localhost")


def tell(deployment, rows):
    began = time.monotonic()
    console.print(f"Starting two Celery workers, with {'Redis' if settings.REDIS else 'SQLite'} as store and broker.")
    call_command("migrate", verbosity=0)
    with celery_app.connection_for_write() as broker:
        for queue in ("critical", "celery", "low"):  # SQLite's broker cannot create these from two workers at once.
            celery_app.amqp.queues[queue](broker.default_channel).declare()
    Product.objects.create(sku="MUG", name="Mug", price="9.50", stock=100)
    Product.objects.create(sku="TEA", name="Tea", price="4.25", stock=100)
    Product.objects.create(sku="URN", name="Urn", price="80.00", stock=0)
    critical = deployment.start_worker("critical", concurrency=1)
    deployment.start_worker("celery,low", concurrency=1)

    one_big_job(deployment)
    orders, critical = flow(deployment, critical)
    orders.append(bank_transfer(deployment, critical))
    import_products(deployment, rows)

    if wrong := [order.pk for order in orders if count(order, "charge") != 1]:
        sys.exit(f"These orders of the flow were not charged exactly once: {wrong}")
    console.print(f"\nEvery order of the flow was charged once. ({time.monotonic() - began:.0f} s)", style="bold green")


def one_big_job(deployment):
    console.rule("1. One big job")
    console.print("One task does everything. Analytics fails twice, so Celery retries the task.")
    orders = []
    for number, (sku, quantity) in enumerate(BASKETS):
        product = Product.objects.get(sku=sku)
        cents = int(product.price * 100) * quantity
        orders.append(Order.objects.create(email="buyer@example.com", product=product, quantity=quantity, cents=cents))
        if number < 2:
            outside.fail("analytics", "down")
        process_order.delay(orders[-1].pk)
        wait(deployment, "the big job", lambda: not Order.objects.filter(status="placed").exists())
    print_ledger(orders)


def flow(deployment, critical):
    console.rule("2. The same orders as a flow")
    console.print("Each form is submitted twice. Analytics fails twice, and then answers 429.")
    outside.fail("analytics", "down", "down", "busy")
    outside.fail("gateway", "hang")
    forms = [browser.get("/").url for _ in BASKETS]
    for form, (sku, quantity) in 2 * list(zip(forms, BASKETS, strict=True)):
        offer = f"{sku}@{Product.objects.get(sku=sku).price}"
        browser.post(form, {"email": "buyer@example.com", "offer": offer, "quantity": quantity})
    orders = list(Order.objects.order_by("pk")[len(BASKETS) :])  # The first ones are the big job's.

    [paid] = wait(deployment, "a charge", lambda: [order for order in orders if gateway.ledger(order.pk)])
    deployment.kill(critical)
    console.print(f"The gateway has charged order {paid.pk} and not yet answered: kill -9 of that worker.")
    critical = deployment.start_worker("critical", concurrency=1)
    console.print("When the lease runs out, a new worker asks again with the same key.")
    wait(deployment, "the flows", lambda: all(map(is_settled, orders)))
    print_ledger(orders)
    return orders, critical


def bank_transfer(deployment, critical):
    console.rule("3. A workflow that waits for a bank transfer")
    form = {"email": "buyer@example.com", "offer": "MUG@9.50", "quantity": 1, "method": "transfer"}
    browser.post(browser.get("/").url, form)
    order = Order.objects.latest("pk")
    job = get_job(collect_transfer.si(order.pk, order.cents))
    show = [sys.executable, "-m", "celery", "-A", "config", "idem", "show", job.id, "--json"]

    def waiting():
        shown = json.loads(subprocess.run(show, cwd=Path(__file__).parent, capture_output=True, check=True).stdout)
        return shown["workflow"]["waiting"] and shown["why"]

    console.print(f"Order {order.pk} is placed. {wait(deployment, 'the workflow', waiting)}")
    deployment.kill(critical)
    console.print("kill -9 of the workflow's worker. With none running, the gateway sends its webhook, twice.")
    gateway.transfer(order.pk, order.cents, deliveries=2)
    deployment.start_worker("critical", concurrency=1)
    wait(deployment, "the transfer", lambda: is_settled(order))
    console.print(f"A new worker has gone on from the wait: order {order.pk} is {order.status}.")
    return order


def is_settled(order):
    order.refresh_from_db()
    if order.status == "refunded":
        return True
    confirmed = any(job.args == [order.pk] for job in find_jobs(task="shop.tasks.send_confirmation", state="SUCCESS"))
    return confirmed and analytics.events(order.pk) and AuditEntry.objects.filter(order=order).exists()


def import_products(deployment, rows):
    console.rule(f"4. An import of {rows:,} rows")
    lines = [f"P-{number},Product {number},{number % 90 + 1}.95,{number % 50}" for number in range(rows)]
    lines[rows // 3], lines[rows * 2 // 3] = "BAD-1,Teapot,ask us,3", "BAD-2,Saucer,2.50,-4"
    file = SimpleUploadedFile("products.csv", "\n".join(["sku,name,price,stock", *lines]).encode())
    browser.force_login(User.objects.create(username="staff", is_staff=True))
    browser.post(browser.get("/imports/").url, {"file": file, "encoding": "utf-8-sig", "email": "staff@example.com"})
    uploads = Upload.objects.defer("rows")
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as progress:
        bar = progress.add_task("Importing", total=rows)

        def summary():
            upload = uploads.get()
            progress.update(bar, completed=upload.rows_done())
            return upload.summary

        text = wait(deployment, "the import", summary, PATIENCE + rows / 50)
    console.print(f"One e-mail sums it up:\n{text}")


def count(order, kind):
    return sum(entry["kind"] == kind for entry in gateway.ledger(order.pk))


def print_ledger(orders):
    table = Table("Order", "Basket", "Status", title="The gateway's ledger", caption="The urn is sold out.")
    for heading in ("Requests", "Charges", "Refunds", "Paid"):
        table.add_column(heading, justify="right")
    for order in orders:
        order.refresh_from_db()
        entries, charges = gateway.ledger(order.pk), count(order, "charge")
        numbers = (sum(entry["requests"] for entry in entries), charges, count(order, "refund"))
        paid = sum(entry["cents"] for entry in entries) / 100
        cells = (order.pk, f"{order.quantity} x {order.product}", order.status, *numbers, f"{paid:.2f}")
        table.add_row(*map(str, cells), style="" if charges == 1 else "bold red")
    console.print(table)


def wait(deployment, what, condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if any(worker.poll() is not None for worker in deployment.workers):
            deployment.give_up("A worker has stopped.")
        if time.monotonic() > deadline:
            deployment.give_up(f"Gave up waiting for {what}.")
        time.sleep(0.2)
    return result
