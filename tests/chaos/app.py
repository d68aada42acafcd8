"""The program that a chaos run torments: its tasks, flows, senders and workers. All write to the ledger."""

import ctypes
import json
import os
import signal
import time
from contextlib import suppress
from functools import partial
from random import Random
from secrets import token_hex
from types import SimpleNamespace

import celery
import django
import kombu
from celery import signals
from django.conf import settings
from django.db import connection, transaction

import celery_idem
from celery_idem import Batch, Event, IdempotentTask, Limit, RetryPolicy, current_job, remember, sleep, workflow
from celery_idem.machine import attempts
from celery_idem.model.runs import Run
from celery_idem.runtime import leases

from ..support import ledger
from .plan import CONCURRENCY, LINES, MEMBERS, QUEUES, rate, shape

RUN = SimpleNamespace(**json.loads(os.environ["IDEM_CHAOS"]))
DATABASE = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "postgres", "HOST": "127.0.0.1"}
settings.configure(INSTALLED_APPS=["celery_idem.django"], DATABASES={"default": {**DATABASE, "CONN_MAX_AGE": 60}})
django.setup()

app = celery.Celery("chaos", broker=RUN.broker_url)
app.conf.update(broker_connection_retry_on_startup=True, broker_connection_max_retries=None, worker_lost_wait=1)
app.conf.update(worker_enable_remote_control=False)
if RUN.plain:
    # Everything that Celery offers against losing a task.
    app.conf.update(task_acks_late=True, task_reject_on_worker_lost=True, result_backend_always_retry=True)
    app.conf.broker_transport_options = {"visibility_timeout": RUN.visibility, "confirm_publish": True}
    task = partial(app.task, autoretry_for=(Exception,), max_retries=25, default_retry_delay=0.1)
    canvas = celery
else:
    task = partial(app.task, base=IdempotentTask, retry=RetryPolicy(wait=0.1, max_wait=1))
    canvas = celery_idem


def connect(store_port):
    """Each process reaches the store through a port of its own, so that it can be cut off alone."""
    on_redis = RUN.store == "redis"
    connection.settings_dict["PORT"] = RUN.database_port if on_redis else store_port
    url = f"redis://127.0.0.1:{store_port}/0"
    if RUN.plain:
        app.conf.result_backend = url
    else:
        app.conf.idem = {"store": url if on_redis else "django", "lease": RUN.lease}


def sql(statement, *params):
    with connection.cursor() as cursor:
        cursor.execute(statement, params or None)
        return cursor.fetchall() if cursor.description else cursor.rowcount


def body(received, flow, name):
    """Returns a name for this one run, so that the ledger can tell which run's result was recorded and passed on."""
    request, run = celery.current_task.request, token_hex(6)
    key = request.id if RUN.plain else current_job().idempotency_key
    ledger.write("began", run, flow=flow, name=name, id=request.id, key=key, received=received, group=os.getpgrp())
    if name == "paced" and not RUN.plain:
        ledger.write("claimed", run, at=current_job().snapshot.due / 1e6 - RUN.lease)
    if (name == "flaky" or (name == "ordered" and flow % 5 == 0)) and not request.retries:
        ledger.write("raised", run)
        raise ConnectionError
    if name == "slow":
        (ledger.folder() / "busy").write_text(str(os.getpid()))
        for _ in range(15):  # In steps, so that a frozen body still has work left when it thaws.
            time.sleep(RUN.lease / 10)
    elif name in ("narrow", "ordered"):
        time.sleep(0.02)
    elif name == "hog":
        ctypes.PyDLL(None).usleep(round(RUN.lease * 1.5e6))  # PyDLL keeps the GIL.
    elif name == "reserve" and RUN.store == "postgres":
        try:
            sql("INSERT INTO reservation VALUES (%s)", flow)
        except django.db.OperationalError:  # A kept connection can have died in an outage long past.
            ledger.write("raised", run)
            raise
    ledger.write("ended", run)
    return run


step = task(name="step")(body)
reserve = task(name="reserve", **{"atomic": True} if RUN.store == "postgres" else {})(body)
LIMITS = {
    "narrow": Limit(concurrency=CONCURRENCY),
    "paced": Limit(rate=f"{rate(RUN)}/s"),
    "ordered": Limit(ordered=True, per=lambda received, flow, name: flow % LINES),
}
limited = {name: task(name=name, limit=limit)(body) for name, limit in LIMITS.items()}


@task(name="fill")
def fill(flow):
    members = [step.si(None, flow, name) for name in MEMBERS]
    if RUN.plain:
        canvas.chord(members, step.si(None, flow, "callback")).delay()
    else:
        with Batch(on_success=step.s(flow, "callback")) as batch:
            batch.add(members[:2])
            batch.add(members[2:])
    return body(None, flow, "fill")


paid = Event("paid", app, key="flow")


def await_payment(flow):
    """Waits for ever if its webhook is lost, and leaves out a step if a pass sees what an earlier one did not."""
    token = remember(token_hex, 4)
    shipped = step(step(None, flow, "charge"), flow, "ship")
    paid.wait(flow)
    sides = [step.delay(shipped, flow, name) for name in ("mail", "flaky" if flow % 10 == 0 else "audit")]
    sleep(0.1)
    if paid.wait(flow, timeout=0.1) is None and remember(str, token) == token:
        step([side.get() for side in sides], flow, "callback")


if not RUN.plain:
    await_payment = workflow(name="await_payment")(await_payment)


@signals.task_success.connect
def note_success(result, **_):
    ledger.write("recorded", result)


def build(flow, kind):
    if kind == "batch":
        return fill.si(flow)
    if kind == "workflow":
        return await_payment.si(flow)
    if kind == "order":
        last = canvas.group(step.s(flow, "mail"), step.s(flow, "flaky" if flow % 10 == 0 else "audit"))
        first = step.si(None, flow, "charge").set(queue="critical")
        return canvas.chain(first, reserve.s(flow, "reserve"), last, step.s(flow, "callback"))
    first = limited.get(kind, step).si(None, flow, kind).set(queue="hog" if kind == "hog" else "celery")
    return canvas.chain(first, step.s(flow, "next"))


def die_if_asked():
    if ledger.flag("die"):
        ledger.set_flag("die", False)
        os.kill(os.getpid(), signal.SIGKILL)


def pay(flow, kind):
    """The webhook comes twice, and a third time if its sender fails."""
    for _ in range(2 * (kind == "workflow")):
        paid.publish(flow)


def send_one(flow):
    kind, how = shape(RUN, flow)
    if how == "at once":
        build(flow, kind).delay()
        pay(flow, kind)
        return
    with transaction.atomic():
        # The row is the proof of acceptance, so nobody sends this flow again once it has committed.
        if sql("INSERT INTO sale VALUES (%s) ON CONFLICT DO NOTHING", flow):
            transaction.on_commit(die_if_asked)
            send = build(flow, kind).delay
            transaction.on_commit(send) if RUN.plain else send()
            pay(flow, kind)
        transaction.set_rollback(how == "rolled back")


def send(number):
    """Send every other flow. As a client would, send one again until it is known to have been accepted."""
    progress = ledger.folder() / f"sender-{number}"
    for flow in range(number + 2 * progress.stat().st_size, RUN.flows, 2):
        time.sleep(max(0, (ledger.folder() / "go").stat().st_mtime + RUN.seconds * flow / RUN.flows - time.time()))
        while True:
            try:
                send_one(flow)
                break
            except Exception as error:
                print(f"Flow {flow} was refused: {error!r}", flush=True)
                if not isinstance(error, celery_idem.StoreUnavailable | django.db.Error) and not RUN.plain:
                    ledger.write("surprise", repr(error))
                connection.close()
                time.sleep(Random().uniform(0.1, 0.3))
        with progress.open("a") as file:
            file.write(".")


def work(number):
    # No thread can renew a lease while another keeps the GIL, so such bodies belong on prefork.
    pool, queues = ("threads", QUEUES[:-1]) if number == 2 else ("prefork", QUEUES)
    signals.worker_ready.connect(lambda **_: ledger.set_flag(f"ready-{os.getpid()}"), weak=False)
    options = [f"--pool={pool}", "--concurrency=3", f"--queues={','.join(queues)}", f"--hostname=w{os.getpid()}"]
    with suppress(SystemExit):
        app.worker_main(["worker", *options, "--without-mingle", "--without-gossip", "--without-heartbeat"])


def main(role, number, store_port):
    os.setsid()
    with open(ledger.folder() / f"{role}-{number}.log", "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    connect(store_port)
    publish = kombu.Producer._publish

    def publish_twice_if_asked(*args, **kwargs):
        if ledger.flag("double"):
            publish(*args, **kwargs)
        return publish(*args, **kwargs)

    kombu.Producer._publish = publish_twice_if_asked
    if RUN.sabotage == "token":
        attempts.holding = lambda tx, job: tx.get(job.id, Run)
    elif RUN.sabotage == "renewal":
        leases.Leases.work = lambda self: None
    elif RUN.sabotage == "relay":
        from celery_idem.django.transactions import DjangoTransactions

        DjangoTransactions.deliver_outbox = lambda self: False
    {"sender": send, "worker": work}[role](number)
