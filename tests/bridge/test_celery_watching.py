"""Signals, result backends, worker events, Sentry and OpenTelemetry see every job under its own id."""

import json
import socket
from collections import Counter
from urllib.request import urlopen

import pytest
import sentry_sdk
from celery import shared_task

from celery_idem import idempotent_task

from ..support import ledger
from ..support.ledger import until
from ..support.tasks import add, broken, echo, flaky
from .test_celery_canvas import deploy

pytestmark = pytest.mark.stores("redis")


@idempotent_task
def speak(name):
    sentry_sdk.capture_message(name)


@shared_task
def speak_plainly(name):
    sentry_sdk.capture_message(name)


@idempotent_task(ttl=0)
def count_runs(name):
    ledger.note("run", name)
    if ledger.flag("fail"):
        raise count_runs.retry(exc=KeyError(name), max_retries=0)
    return len(ledger.read("run"))


SENDER = """
import celery, celery_idem, sentry_sdk
from opentelemetry import trace
from tests.support import ledger, watched
from tests.bridge.test_celery_watching import speak, speak_plainly

def flow(name):
    celery_idem.chain(speak.si(f"{name} 1"), celery_idem.group(speak.si(f"{name} 2"), speak.si(f"{name} 3"))).delay()
def canvas(name):
    celery.chain(speak.si(f"{name} 1"), speak_plainly.si(f"{name} 2"), speak.si(f"{name} 3")).delay()
def message(name):
    app.send_task(speak.name, [f"{name} 1"], chain=[speak_plainly.si(f"{name} 3"), speak.si(f"{name} 2")])

for send in flow, canvas, message:
    sentry_sdk.continue_trace({})
    with sentry_sdk.start_span(name="request"), trace.get_tracer("test").start_as_current_span("request") as span:
        ledger.write("sender", send.__name__, otel=span.context.trace_id, sentry=sentry_sdk.get_traceparent()[:32])
        send(send.__name__)
"""


def test_signals_a_backend_sentry_and_opentelemetry_see_each_job_and_the_senders_trace(site):
    deploy(site)
    # Sent without Sentry, and before the worker starts, so that they have to share messages.
    jobs = [echo.delay(n) for n in range(40)]
    retried, failed = flaky.delay("retried", 1), broken.delay("failed")
    site.configure(imports=[__name__, "tests.support.watched"])
    site.worker()
    sender = site.python(SENDER)
    for job in *jobs, retried, failed:
        until(lambda: ("task_postrun", job.id) in {(e.value, e.id) for e in ledger.read("signal")})  # noqa: B023
    until(lambda: sum(entry.id == retried.id for entry in ledger.read("signal")) == 6)
    messages = {entry.lease for entry in ledger.read("signal") if entry.task == echo.name}
    assert len(messages) < len(jobs)

    def signals(job):
        return [entry.value[5:] for entry in ledger.read("signal") if entry.id == job.id]

    assert [signals(job) for job in jobs] == [["prerun", "success", "postrun"]] * 40
    assert sorted(signals(retried)) == sorted(["prerun", "retry", "postrun", "prerun", "success", "postrun"])
    assert signals(failed) == ["prerun", "failure", "postrun"]
    assert {entry.id for entry in ledger.read("signal") if entry.task == echo.name} == {job.id for job in jobs}
    spans = [span for span in ledger.read("span") if span.value == f"run/{echo.name}"]
    assert Counter(span.id for span in spans) == Counter(job.id for job in jobs)
    assert [span.ok for span in ledger.read("span") if span.id == failed.id] == [False]
    errors = [(entry.value, entry.id) for entry in ledger.read("sentry") if entry.value.endswith("Error")]
    assert errors == [("ValueError", failed.id)]

    assert [site.app.AsyncResult(job.id).get(30) for job in (*jobs, retried)] == [*range(40), "retried"]
    assert repr(site.app.AsyncResult(failed.id).result) == "ValueError('failed')"
    for run in 1, 2:
        id = count_runs.delay("again").id
        until(lambda: site.app.AsyncResult(id).result == run)  # noqa: B023
    ledger.set_flag("fail")
    last = count_runs.delay("again").id
    until(lambda: site.app.AsyncResult(last).state == "FAILURE")
    assert site.app.AsyncResult(id).result == 2

    # A worker with Sentry makes the same key of a message as a sender without it does of a call.
    assert site.app.send_task(echo.name, [0]).get(30) == 0
    assert len(ledger.read("echo")) == 40

    assert sender.wait(60) == 0, sender.output()
    assert len({(entry.otel, entry.sentry) for entry in ledger.read("sender")}) == 3
    for sent in ledger.read("sender"):
        for step in 1, 2, 3:
            name = f"{sent.value} {step}"
            [event] = until(lambda: [e for e in ledger.read("sentry") if e.value == name])  # noqa: B023
            [span] = until(lambda: [s for s in ledger.read("span") if s.id == event.id and s.value[:3] == "run"])  # noqa: B023
            assert (name, event.trace, span.trace) == (name, sent.sentry, sent.otel)


def test_flower_shows_each_job_and_no_wake_up(site):
    site.configure({"lease": 20})
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    arguments = "-m", "celery", "-A", "tests.support.worker_app", "flower", "--address=127.0.0.1", f"--port={port}"
    site.start(*arguments, env={"FLOWER_UNAUTHENTICATED_API": "true"})
    worker = site.worker("--task-events")

    def flower(path):
        try:
            with urlopen(f"http://127.0.0.1:{port}/{path}", timeout=30) as response:
                return json.load(response)
        except OSError:
            return {}

    until(lambda: flower("workers?json=1").get("data"), 60)
    echo.pause()
    jobs = [echo.delay(n) for n in range(30)]
    echo.resume()
    retried, failed, revoked = flaky.delay("r", 2), broken.delay("f"), echo.apply_async(["later"], countdown=60)
    message = site.app.send_task(add.name, [1, 2])
    site.app.control.revoke(revoked.id)
    assert retried.get(30) == "r"
    added = add.delay(1, 2)

    expected = {job.id: "SUCCESS" for job in (*jobs, retried, added, message)}
    expected |= {failed.id: "FAILURE", revoked.id: "REVOKED"}
    until(lambda: {id: task["state"] for id, task in flower("api/tasks").items()} == expected)
    tasks = flower("api/tasks")
    shown = [(tasks[job.id]["name"], tasks[job.id]["args"], tasks[job.id]["result"]) for job in jobs]
    assert shown == [(echo.name, f"({n},)", str(n)) for n in range(30)]
    assert (tasks[retried.id]["retries"], tasks[failed.id]["exception"]) == (2, "ValueError: f")
    assert (tasks[added.id]["name"], tasks[message.id]["name"]) == (add.name, "celery_idem.relay")
    assert {f"--hostname={task['worker']}" for task in tasks.values()} <= set(worker.args)


def test_a_result_backend_that_is_down_costs_no_attempt(site, tmp_path):
    options = {"retry_policy": {"max_retries": 0}}
    site.configure({"lease": 20}, result_backend=f"redis+socket://{tmp_path}/absent.sock")
    site.configure(result_backend_transport_options=options)
    jobs = [echo.delay(n) for n in range(20)]
    worker = site.worker()
    assert [job.get(60) for job in jobs] == list(range(20))
    assert [entry.attempt for entry in ledger.read("echo")] == [1] * 20
    until(lambda: "Celery could not report" in worker.output())


WITH_RESULTS = """
import os, pickle, celery, django
from django.conf import settings
database = {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["IDEM_TEST_FOLDER"] + "/results.sqlite3"}
database["OPTIONS"] = {"transaction_mode": "IMMEDIATE", "timeout": 30}
settings.configure(INSTALLED_APPS=["django_celery_results", "celery_idem.django"], DATABASES={"default": database})
app = celery.Celery()
app.conf.update(pickle.load(open(os.environ["IDEM_TEST_CONF"], "rb")))
django.setup()
"""
SEND_CHORD = """
from django.core.management import call_command
from tests.support.tasks import add, callback
from tests.bridge.test_celery_canvas import plain
call_command("migrate", verbosity=0, skip_checks=True)
result = celery.chord([add.s(1, 1), plain.s(3), add.s(1, 1)], callback.s()).delay()
open(os.environ["IDEM_TEST_FOLDER"] + "/flag-migrated", "w").close()
print(result.get(90), app.AsyncResult(add.delay(1, 1).id).get(30))
"""


def test_django_celery_results_counts_a_chord_whose_members_share_a_job(site):
    site.configure({"lease": 20, "database": "default"}, result_backend="django-db", imports=[__name__])
    sender = site.start("-c", WITH_RESULTS + SEND_CHORD)
    until(lambda: ledger.flag("migrated") or sender.poll(), 60)
    site.start("-c", WITH_RESULTS + "app.worker_main(['worker', '-c2', '--without-mingle', '--without-gossip'])")
    assert (sender.wait(120), sender.output()) == (0, "[2, 3, 2] 2\n")
    assert (ledger.values("add"), ledger.values("callback")) == ([[1, 1]], [[2, 3, 2]])
