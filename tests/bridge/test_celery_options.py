"""Celery's options, pools, brokers and beat keep their meaning for idempotent tasks."""

import signal
import time

import psutil
import pytest
from celery import Celery, Task, chain, shared_task
from celery.contrib.django.task import DjangoTask
from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded
from kombu import Exchange, Queue
from pydantic import BaseModel

from celery_idem import Cancelled, OutcomeUnknown, RetryPolicy, idempotent_task

from ..support import ledger, servers
from ..support.ledger import until
from ..support.tasks import add, blocked, callback, echo, flaky, nap
from .test_celery_canvas import deploy, plain


class Reporting(Task):
    def __call__(self, *args, **kwargs):
        ledger.write("around", self.request.id)
        return self.run(*args, **kwargs)

    def apply_async(self, args=None, kwargs=None, task_id=None, producer=None, link=None, **options):
        return super().apply_async(args, kwargs, task_id, producer, link, **options, headers={"tenant": "acme"})

    def on_success(self, value, id, args, kwargs):
        ledger.write("on_success", id)

    def on_failure(self, error, id, args, kwargs, einfo):
        ledger.write("on_failure", [id, type(error).__name__])


class Address(BaseModel):
    city: str


@idempotent_task(base=Reporting, bind=True)
def reported(self, value):
    ledger.note("reported", self.request.headers["tenant"])
    return value


@idempotent_task(pydantic=True)
def modelled(address: Address) -> Address:
    ledger.note("modelled", address.city)
    return Address(city=address.city.upper())


@idempotent_task(rate_limit="5/s")
def throttled(n):
    ledger.note("throttled", n)


def hang(name):
    ledger.note("hang", name)
    if not ledger.flag("mended"):
        time.sleep(120)
    return name


@shared_task
def plain_hang():
    ledger.write("hang", "plain")
    time.sleep(120)


TWICE = RetryPolicy(attempts=2, wait=0.05)
hard = idempotent_task(name="limits.hard", base=Reporting, time_limit=1, retry=TWICE)(hang)
soft = idempotent_task(name="limits.soft", soft_time_limit=1, retry=TWICE)(hang)
fragile = idempotent_task(name="limits.fail_on_crash", on_crash="fail")(hang)


@pytest.mark.stores("redis")
def test_a_time_limit_or_a_cold_shutdown_ends_a_run_and_the_retry_policy_decides(site):
    deploy(site)
    site.configure(imports=[__name__])
    worker = site.worker(concurrency=4)
    jobs = {
        TimeLimitExceeded: [hard.delay("hard")],
        SoftTimeLimitExceeded: [soft.delay("soft")],
        OutcomeUnknown: [fragile.apply_async([limit], **{limit: 1}) for limit in ("time_limit", "soft_time_limit")],
    }
    for error, some in jobs.items():
        assert [type(job.get(60, propagate=False)) for job in some] == [error] * len(some)
    assert sorted(ledger.values("hang")) == ["hard", "hard", "soft", "soft", "soft_time_limit", "time_limit"]
    id = jobs[TimeLimitExceeded][0].id
    assert until(lambda: ledger.values("on_failure")) == [[id, "TimeLimitExceeded"]]
    assert site.app.AsyncResult(id).state == "FAILURE"

    ledger.set_flag("mended")
    assert (hard.delay("hard").get(30), soft.delay("soft").get(30)) == ("hard", "soft")
    assert fragile.delay("time_limit").failed()

    # A cold shutdown hands a job on without waiting for its lease.
    job = blocked.delay("go")
    until(lambda: ledger.read("blocked") and site.messages() == (0, 1))
    worker.send_signal(signal.SIGQUIT)
    worker.wait(30)
    assert not psutil.pid_exists(ledger.read("blocked")[0].pid)
    assert job.state == "PENDING"


@pytest.mark.stores("redis")
@pytest.mark.parametrize("is_job", [True, False])
def test_after_the_signal_for_a_cold_shutdown_no_job_begins_and_no_plain_task_is_waited_for(site, is_job):
    # With these, the worker logs that it has had the signal.
    site.configure(imports=[__name__], worker_soft_shutdown_timeout=0.01, worker_enable_soft_shutdown_on_idle=True)
    worker = site.worker(concurrency=1)
    (child,) = psutil.Process(worker.pid).children()
    # A worker is ready before its child is, and Celery writes nothing to a child that has not reported in.
    plain.delay("up")
    until(lambda: ledger.read("plain") and site.messages() == (0, 0))
    child.suspend()
    sent = fragile.delay("late") if is_job else plain_hang.delay()
    until(lambda: (site.messages() or (0,))[0])
    worker.send_signal(signal.SIGQUIT)
    until(lambda: "Initiating Soft Shutdown" in worker.output())
    child.resume()
    worker.wait(30)
    assert (ledger.values("hang"), child.is_running()) == ([] if is_job else ["plain"], False)
    assert not is_job or (sent.state, sent.snapshot.history) == ("PENDING", ())


@pytest.mark.stores("redis")
def test_revoke_expires_priority_rate_limit_and_a_base_class_keep_their_meaning(site):
    deploy(site)
    site.configure({"scope": None}, imports=[__name__])  # A direct call lacks the header that the base class adds.
    expired = echo.apply_async(["expired"], expires=0.01)
    ranked = [callback.apply_async([priority, "ranked"], priority=priority) for priority in (9, 3, 6)]
    site.engine.waker.flush()
    site.worker("--prefetch-multiplier=1", concurrency=1)
    assert [job.get(30) for job in ranked] == [9, 3, 6]
    assert ledger.values("ranked") == [3, 6, 9]
    with pytest.raises(Cancelled, match="expired"):
        expired.get(30)
    until(lambda: site.app.AsyncResult(expired.id).state == "REVOKED")
    assert echo.delay("expired").get(30) == "expired"

    def revoke(id, **options):
        assert site.app.control.revoke(id, reply=True, limit=1, timeout=30, **options)

    waiting, named = echo.apply_async(["later"], countdown=60), echo.apply_async(["named"], countdown=60, task_id="n")
    revoke([waiting.id, "n"])
    until(named.ready)
    assert (waiting.state, named.state, site.app.AsyncResult(waiting.id).state) == ("REVOKED",) * 3
    with pytest.raises(Cancelled, match="free=True"):
        echo.delay("later")
    assert waiting.retry()
    assert waiting.get(30) == "later"

    spared = blocked.delay("spared")
    until(lambda: ledger.read("blocked"))
    revoke(spared.id)
    ledger.set_flag("spared")
    assert spared.get(30) == "spared"
    for name, kill in {
        "term": lambda job: job.revoke(terminate=True),
        "kill": lambda job: site.app.control.broadcast("terminate", {"signal": "KILL", "task_id": job.id}),
    }.items():
        job = blocked.delay(name)
        until(lambda: name in ledger.values("blocked"))  # noqa: B023
        kill(job)
        with pytest.raises(Cancelled):
            job.get(15)
        until(lambda: site.app.AsyncResult(job.id).state == "REVOKED")  # noqa: B023
    assert (ledger.values("blocked"), ledger.values("unblocked")) == (["spared", "term", "kill"], ["spared"])

    for job in [throttled.delay(n) for n in range(8)]:
        job.get(30)
    times = [entry.time for entry in ledger.read("throttled")]
    assert times[-1] - times[0] > 1

    job = reported.delay(1)
    assert (job.get(30), reported(1), reported.delay(1).duplicate) == (1, 1, True)
    assert until(lambda: ledger.values("on_success")) == ledger.values("around") == [job.id]
    assert ledger.values("reported") == ["acme"]
    assert modelled.delay({"city": "oslo"}).get(30) == modelled({"city": "oslo"}) == {"city": "OSLO"}
    assert ledger.values("modelled") == ["oslo"]


@pytest.mark.stores("memory")
@pytest.mark.parametrize("base", [Reporting, DjangoTask])
def test_a_converted_task_keeps_the_base_class_of_its_app(site, base):
    with Celery(task_cls=base, set_as_current=False) as app:
        task = app.tasks[echo.name]
        assert isinstance(task, base)
        assert task.delay_on_commit.__module__ == "celery_idem.bridge.task"
    assert not isinstance(site.app.tasks[echo.name], base)


@pytest.mark.stores("redis")
def test_max_tasks_per_child_counts_jobs(site):
    site.configure({"lease": 20})
    jobs = [echo.delay(n) for n in range(2)]
    site.worker("--max-tasks-per-child=1", concurrency=2)
    assert [job.get(60) for job in jobs] == [0, 1]
    assert len({entry.pid for entry in ledger.read("echo")}) == 2


@pytest.mark.stores("redis")
@pytest.mark.parametrize("pool", ["gevent", "solo"])
def test_a_pool_runs_jobs_and_renews_their_leases_in_redis(site, pool):
    try_pool(site, pool)


@pytest.mark.stores("postgres")
@pytest.mark.parametrize("pool", ["gevent", "threads"])
def test_a_pool_runs_jobs_and_renews_their_leases_in_a_database(site, pool):
    try_pool(site, pool)


def try_pool(site, pool):
    site.configure({"lease": 3}, imports=[__name__])
    site.worker(pool=pool, concurrency=4)
    long = nap.delay("long", 7)
    until(lambda: ledger.read("nap"))
    short = [flaky.delay(f"job {n}", 1) for n in range(10) for _ in range(2)]
    chain(echo.si("first"), plain.s(), callback.s()).delay()
    site.app.send_task(add.name, [1, 2], link=callback.s("linked"))
    if pool == "gevent":
        assert type(hard.delay("hard").get(30, propagate=False)) is TimeLimitExceeded
        killed = blocked.delay("killed")
        until(lambda: ledger.read("blocked"))
        killed.revoke(terminate=True)
        assert type(killed.get(30, propagate=False)) is Cancelled
    assert (long.get(60), len(ledger.read("nap"))) == ("long", 1)
    assert [job.get(30) for job in short] == [f"job {n // 2}" for n in range(20)]
    assert len(ledger.read("flaky")) == 20
    assert (until(lambda: ledger.values("callback")), until(lambda: ledger.values("linked"))) == (["first"], [3])


@pytest.mark.stores("postgres")
def test_rabbitmq_carries_jobs_canvases_priorities_and_rpc_results(site):
    servers.need("rabbitmq")
    queue = Queue(site.name, site.name, site.name, queue_arguments={"x-max-priority": 9})
    site.configure(
        {"lease": 20},
        broker_url=servers.URLS["rabbitmq"],
        broker_transport_options={},
        task_queues=[queue],
        task_default_queue=site.name,
        control_exchange=site.name,
        control_queue_exclusive=True,
        result_backend="rpc://",
        imports=[__name__],
    )
    try:
        ranked = [callback.apply_async([priority, "ranked"], priority=priority) for priority in (1, 8, 4)]
        site.engine.waker.flush()
        worker = site.worker("--prefetch-multiplier=1", "--without-heartbeat", concurrency=1, queues=site.name)
        assert [job.get(30) for job in ranked] == [1, 8, 4]
        assert ledger.values("ranked") == [8, 4, 1]
        early = chain(add.si(1, 1), plain.s(), add.s(1)).delay()
        until(lambda: [2, 1] in ledger.values("add"))
        assert [job.get(30) for job in [flaky.delay(f"job {n}", 1) for n in range(20)]][-1] == "job 19"
        assert (early.get(30), site.app.send_task(add.name, [1, 1]).get(30)) == (3, 2)
        assert (ledger.values("add"), len(ledger.read("flaky"))) == ([[1, 1], [2, 1]], 40)

        job = blocked.delay("go")
        psutil.Process(until(lambda: ledger.read("blocked"))[0].pid).kill()
        ledger.set_flag("go")
        assert job.get(30) == "go"
        worker.terminate()
        assert worker.wait(60) == 0
    finally:
        for process in site.processes:
            process.kill()
        site.engine.waker.stop()
        with site.app.connection_for_write() as connection:
            channel = connection.default_channel
            for name in site.name, site.app.thread_oid:
                channel.queue_delete(name)
            for name in site.name, f"{site.name}.pidbox", f"reply.{site.name}.pidbox":
                channel.exchange_delete(name)


@pytest.mark.stores("postgres")
def test_a_plain_message_from_a_topic_exchange_becomes_a_job_on_its_queue(site):
    servers.need("rabbitmq")
    topic, names = Exchange(site.name, "topic"), (site.name, f"{site.name}-feeds")
    site.configure(
        broker_url=servers.URLS["rabbitmq"],
        broker_transport_options={},
        task_queues=[Queue(name, topic, f"{name}.#") for name in names],
        task_default_queue=site.name,
        worker_enable_remote_control=False,
    )
    try:
        site.worker("--without-heartbeat", queues=names[1])
        site.app.send_task(echo.name, [1], queue=names[1])
        assert until(lambda: ledger.read("echo"))[0].queue == names[1]
    finally:
        for process in site.processes:
            process.kill()
        site.engine.waker.stop()
        with site.app.connection_for_write() as connection:
            for name in names:
                connection.default_channel.queue_delete(name)
            connection.default_channel.exchange_delete(site.name)


WITHOUT_DJANGO = """
import os, pickle, sys
sys.modules["django"] = None
del os.environ["DJANGO_SETTINGS_MODULE"]
from celery import Celery
app = Celery()
app.conf.update(pickle.load(open(os.environ["IDEM_TEST_CONF"], "rb")))
"""


@pytest.mark.stores("redis")
def test_plain_celery_needs_no_django(site):
    site.configure({"lease": 20})
    site.start("-c", WITHOUT_DJANGO + "app.worker_main(['worker', '-c1', '--without-mingle', '--without-gossip'])")
    send = "from celery_idem import chain; from tests.support.tasks import add\n"
    send += "print(chain(add.si(1, 2), add.s(4)).delay().get(60), add(1, 2))"
    sender = site.start("-c", WITHOUT_DJANGO + send)
    assert (sender.wait(90), sender.output()) == (0, "7 3\n")
    assert ledger.values("add") == [[1, 2], [3, 4]]
