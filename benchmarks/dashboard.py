"""How long the dashboard's pages and `idem status` take when the store is full.

    python -m benchmarks.dashboard [--size 1000000] [--store redis] [--store postgres]

It starts a redis-server of its own, and makes a database of its own on the server at IDEM_TEST_POSTGRES.
It exits with 1 if a page takes more than 300 ms, a search more than 2 s for each 100,000 jobs, or either holds
Redis for more than 20 ms.
"""

import argparse
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from statistics import median
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import django
import psycopg
import redis
from celery import Celery
from click.testing import CliRunner
from django.conf import settings
from msgspec.structs import replace

from celery_idem import chain, group, idempotent_task
from celery_idem.model.interests import Member
from celery_idem.model.keys import as_id, digest
from celery_idem.model.records import dump
from celery_idem.model.rows import NEVER, PENDING, SECOND, Counts, Lane, Phase
from celery_idem.model.runs import Attempt, Batch, Task
from celery_idem.model.specs import Failure, Kind
from celery_idem.model.stored import encode
from celery_idem.ops.cli import idem
from celery_idem.runtime.engine import Engine
from celery_idem.stores import Change, Part, Write

PAGE_MS, SEARCH_MS, REDIS_MS, REPEATS = 300, 2000, 20, 7
POSTGRES = os.environ.get("IDEM_TEST_POSTGRES", "postgres://127.0.0.1:5432/test")
DATABASE = f"idem_dashboard_{os.getpid()}"
QUEUES = {
    "critical": "shop.charge shop.reserve shop.refund shop.check_fraud shop.handle_webhook",
    "celery": "mail.confirm mail.receipt mail.reset_password shop.invoice shop.ship crm.sync_contact crm.sync_deal",
    "low": "shop.track_order shop.audit search.reindex media.thumbnail reports.daily reports.export files.scan",
}
LANES = [str(Lane(task, queue)) for queue, tasks in QUEUES.items() for task in tasks.split()]
MIX = {Phase.SUCCEEDED: 850, Phase.READY: 70, Phase.LATER: 30, Phase.BACKOFF: 10, Phase.FAILED: 35, Phase.CANCELLED: 5}
TRACE = "Traceback (most recent call last):\n" + '  File "shop/tasks.py", line 31, in charge\n    gateway.call()\n' * 6
ERRORS = [Failure(name, "shop", "the gateway answered 503", "", TRACE) for name in ("GatewayDown", "Timeout")]
BATCH = as_id(digest("batch"))
urlpatterns = []


@idempotent_task(name="shop.step")
def step(order_id, name): ...


def id_of(name):
    return as_id(digest(str(name)))


def job(number, lane, phase, now, days):
    """A job as a worker leaves it. Those that have ended are spread over these days."""
    ago = random.randrange(round(days * 86400 * SECOND))
    due = {Phase.READY: now - ago // 1000, Phase.LATER: now + ago, Phase.BACKOFF: now + ago // 100}.get(
        phase, now - ago
    )
    record = Task(id=id_of(number), key=digest("key", str(number)), current=True, lane=lane, phase=phase, due=due)
    record.args, record.names = f'[[{number},{{"currency":"EUR","api_token":"t-{number}"}}],{{}}]', ("order_id", "how")
    record.keep = (180 if phase is Phase.FAILED else 7) * 86400
    if phase in (Phase.SUCCEEDED, Phase.FAILED, Phase.BACKOFF):
        record.error = None if phase is Phase.SUCCEEDED else random.choice(ERRORS)
        record.result, record.attempts = f'"ok-{number}"', 1
        record.history = (Attempt(min(due, now), 12000, "celery@worker-1", record.error),)
    return record


def write(record, counts=Counts()):  # noqa: B008
    return Write(record.id, "", record.index, record.due, "", dump(record), counts, record.key)


def fill(engine, size):
    """A week of twenty tasks, a few of them busy. A tenth of the jobs are one batch of the last hour.

    On top of these comes a campaign, a twentieth of the size, whose jobs all have the same `eta`.
    """
    now, members, weights = engine.clock.now(), size // 10, [1 / rank for rank in range(1, len(LANES) + 1)]
    phases = random.choices(list(MIX), list(MIX.values()), k=size)
    rows = str(Lane("files.import_row", "low"))
    lanes = [rows] * members + random.choices(LANES, weights, k=size - members)
    tally, numbers = dict.fromkeys((PENDING, "SUCCESS", "FAILURE", "REVOKED"), 0), iter(range(size))
    while lot := list(islice(numbers, 500)):
        records = [job(n, lanes[n], phases[n], now, 1 / 24 if n < members else 7) for n in lot]
        parts = []
        for number, record in zip(range(lot[0], members), records, strict=False):
            tag = record.state if record.state in tally else PENDING
            tally[tag] += 1
            member = Member(state=tag, run=record.id, task=record.task, ended=record.due)
            parts.append(Part(BATCH, record.id, tag, number, encode(member)))
        engine.store.commit(Change("filled", [write(record) for record in records], parts=parts))
    for first in range(size, size + size // 20, 500):
        mails = [job(n, str(Lane("mail.campaign", "low")), Phase.LATER, now, 1) for n in range(first, first + 500)]
        engine.store.commit(Change("filled", [write(replace(mail, due=now + 8 * 86400 * SECOND)) for mail in mails]))
    batch = Batch(id=BATCH, lane=Kind.BATCH.lane, size=members, reached=members, closed=True)
    batch.phase, batch.due = Phase.PARKED, NEVER + now
    engine.store.commit(Change("filled", [write(batch, Counts(*tally.values()))]))
    return id_of(phases.index(Phase.FAILED)), id_of(phases.index(Phase.READY))


@contextmanager
def own_redis(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--slowlog-log-slower-than", "100"]
    with subprocess.Popen(
        ["redis-server", *options, "--slowlog-max-len", "100000"], cwd=folder, stdout=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            server.terminate()


@contextmanager
def own_database():
    with psycopg.connect(POSTGRES, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {DATABASE}")
        try:
            yield "django"
        finally:
            server.execute(f"DROP DATABASE {DATABASE} WITH (FORCE)")


def set_up_django(folder):
    """Returns a client that is logged in to the admin."""
    url = urlsplit(POSTGRES)
    postgres = {"ENGINE": "django.db.backends.postgresql", "NAME": DATABASE, "HOST": url.hostname, "PORT": url.port}
    postgres.update(USER=unquote(url.username or ""), PASSWORD=unquote(url.password or ""))
    processors = ["django.template.context_processors.request", "django.contrib.auth.context_processors.auth"]
    settings.configure(
        SECRET_KEY="benchmark",
        ALLOWED_HOSTS=["testserver"],
        ROOT_URLCONF=__name__,
        STATIC_URL="/static/",
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{folder}/users"}, "jobs": postgres},
        INSTALLED_APPS=[
            *(f"django.contrib.{app}" for app in ("admin", "auth", "contenttypes", "sessions")),
            "celery_idem.django",
        ],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
        ],
        TEMPLATES=[
            {
                "BACKEND": "django.template.backends.django.DjangoTemplates",
                "APP_DIRS": True,
                "OPTIONS": {"context_processors": processors},
            }
        ],
    )
    django.setup()
    from django.contrib import admin
    from django.contrib.auth.models import User
    from django.test import Client

    from celery_idem.django.admin import JobAdmin

    JobAdmin.patience = float("inf")  # So that one request is a whole search.
    urlpatterns.append(django.urls.path("admin/", admin.site.urls))
    django.core.management.call_command("migrate", verbosity=0)
    client = Client()
    client.force_login(User.objects.create_superuser("admin"))
    return client


def measure(name, store, size, client):
    app = Celery("dashboard", fixups=[])
    app.conf.idem = {"store": store, "database": "jobs" if store == "django" else "default"}
    engine = Engine.of(app)
    engine.waker.stop()  # There is no broker.
    if store == "django":
        django.core.management.call_command("migrate", "celery_idem", database="jobs", verbosity=0)
    failed, waiting = fill(engine, size)
    flow = chain(step.si(1, "charge"), step.si(1, "reserve"), group(step.si(1, n) for n in range(1000))).delay()
    if store == "django":
        django.db.connections["jobs"].cursor().execute("VACUUM ANALYZE")  # As autovacuum would have by now.

    def page(path):
        assert client.get(f"/admin/celery_idem/job/{path}").status_code == 200

    def search(text, expected):
        assert expected in client.get("/admin/celery_idem/job/list/", {"search": text}, follow=True).text

    def server_cpu():
        return 1000 * sum(server.info("cpu")[f"used_cpu_{mode}"] for mode in ("user", "sys")) if server else 0

    def status():
        assert "Queue" in CliRunner().invoke(idem, ["status"], obj=SimpleNamespace(app=app)).output

    paths = {
        "overview": "",
        "list: all jobs": "list/",
        "list: three days back": f"list/?before={engine.clock.now() - 3 * 86400 * SECOND}-{'0' * 32}",
        "list: one error": "list/?state=FAILURE&task=shop.charge&error=GatewayDown",
        "job: failed": f"{failed}/",
        "job: waiting": f"{waiting}/",
        "flow": f"{flow.id}/",
        "batch": f"{BATCH}/",
        "batch: all members": f"{BATCH}/?members=&after={size // 20}",
    }
    server, fast = None if store == "django" else redis.Redis.from_url(store), True
    order = size // 21
    searches = {
        "search: one order": partial(search, f"order_id={order}", id_of(order)),
        "search: a short id": partial(search, failed[:8], failed),
        "search: words, no match": partial(search, "nowhere", "No jobs match"),
    }
    runs = {**{what: partial(page, path) for what, path in paths.items()}, **searches, "idem status": status}
    for what, run in runs.items():
        run()  # Compiles the templates.
        if server:
            server.slowlog_reset()
        times, cpu, used = [], time.process_time(), server_cpu()
        for _ in range(REPEATS):
            began = time.perf_counter()
            run()
            times.append(1000 * (time.perf_counter() - began))
        cpu = 1000 * (time.process_time() - cpu) / REPEATS
        log = server.execute_command("SLOWLOG", "GET", -1) if server else []
        held = max((entry[2] for entry in log), default=0) / 1000
        allowed = max(PAGE_MS, SEARCH_MS * size / 100_000 * (what in searches))
        fast &= max(times) <= allowed and held <= REDIS_MS
        figures = [f"{figure:.0f}" for figure in (median(times), max(times), cpu)]
        figures += [f"{(server_cpu() - used) / REPEATS:.0f}", f"{held:.1f}"] if server else ["", ""]
        print("|", " | ".join([name, what, *figures]), "|", flush=True)
    engine.store.close()
    return fast


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=1_000_000, help="how many jobs to store, from 1,000")
    parser.add_argument("--store", action="append", choices=["redis", "postgres"])
    options = parser.parse_args()
    if options.size < 1000:
        parser.error("--size must be at least 1000")
    random.seed(0)
    print(f"{options.size:,} jobs, {REPEATS} requests each, in milliseconds\n")
    print("| store | page | median | slowest | Python CPU | Redis CPU | longest hold on Redis |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        client, fast = set_up_django(folder), True
        for name in options.store or ("redis", "postgres"):
            with own_redis(folder) if name == "redis" else own_database() as store:
                fast &= measure(name, store, options.size, client)
    return int(not fast)


if __name__ == "__main__":
    sys.exit(main())
