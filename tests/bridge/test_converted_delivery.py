"""On real workers, a task that is converted with PER_CALL runs as often as it did before."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from celery import chain, chord

from celery_idem import PER_CALL, IdemError, RetryPolicy, idempotent_task
from celery_idem.bridge.native import adopt_message

from ..support import ledger, servers
from ..support.ledger import until
from ..support.tasks import QUICK
from .test_celery_canvas import deploy, each, plain


@idempotent_task(key=PER_CALL, bind=True, max_retries=2, retry=RetryPolicy(attempts=1))
def send_mails(self, mails):
    for mail in mails:
        try:
            ledger.write("tried", mail)
            if mail == "never" or (mail != "good" and not self.request.retries):
                raise ConnectionError(mail)
            ledger.write("mail", mail)
        except ConnectionError as error:
            self.retry([[mail]], exc=error, throw=False, countdown=0)


@idempotent_task(key=PER_CALL)
def fetch_status(order):
    ledger.note("fetched", order)
    return ledger.values("fetched").count(order)


@idempotent_task(key=PER_CALL, bind=True, max_retries=3)
def poll(self, order, after_error=False):
    if (status := fetch_status(order)) < 3 and self.request.retries < 2:
        raise self.retry(countdown=0, exc=ConnectionError() if after_error else None)
    return status


@idempotent_task(key=PER_CALL, retry=[RetryPolicy(on=IdemError, attempts=1), QUICK])
def fan_out(names, with_context=False):
    attempt = ledger.note("fan out")
    with ThreadPoolExecutor(3) as pool:
        sends = [pool.submit(*[copy_context().run] * with_context, each.delay, name) for name in names]
    ids = sorted(send.result().id for send in sends)
    ledger.write("sent", ids)
    if attempt == 1:
        raise ConnectionError


@idempotent_task(key=PER_CALL, bind=True)
def dies_once(self):
    if not self.request.delivery_info["redelivered"]:
        os.kill(os.getpid(), signal.SIGKILL)
    return "redelivered"


def test_retries_polls_and_threads_neither_lose_nor_repeat_work(site):
    site.configure({"lease": 20}, imports=[__name__])
    site.worker()
    mails = send_mails.delay(["a", "never", "good", "b", "b"])
    polled, failing, sender = poll.delay(1), poll.delay(2, after_error=True), fan_out.delay(["x", "x", "y"])
    assert (polled.get(30), failing.get(30), dies_once.delay().get(30)) == (3, 1, "redelivered")

    mails.get(30)
    until(lambda: len(ledger.read("mail")) == 4 and ledger.values("tried").count("never") == 3)
    assert sorted(ledger.values("mail")) == ["a", "b", "b", "good"]

    sender.get(30)
    first, second = ledger.values("sent")
    assert (first, len(set(first))) == (second, 3)


@pytest.mark.stores("redis")
def test_a_pool_of_threads_refuses_a_send_that_it_cannot_match(site):
    site.configure({"lease": 20}, imports=[__name__])
    site.worker(pool="threads")
    with pytest.raises(IdemError, match="copy_context"):
        fan_out.delay(["x"]).get(30)
    fan_out.delay(["y"], with_context=True).get(30)
    first, second = ledger.values("sent")
    assert (first, until(lambda: ledger.values("each"))) == (second, ["y"])


@pytest.mark.stores("redis")
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_an_id_or_a_frozen_canvas_that_is_sent_again_runs_again(site, broker):
    deploy(site)
    queue = site.name
    if broker == "rabbitmq":
        servers.need(broker)
        site.configure(broker_url=servers.URLS[broker], broker_transport_options={})
    site.configure(task_default_queue=queue, task_queues={queue: {"queue_arguments": {"x-expires": 60_000}}})
    site.worker(queues=queue)
    steps = chain(each.si("first"), plain.si("between"), each.si("last"))
    members = chord([each.si("member"), plain.si(1)], each.si("body"))
    steps.freeze(), members.freeze()
    for times in 1, 2:
        jobs = [each.apply_async(["named"], task_id="sync-42") for _ in range(2)]
        site.app.send_task(each.name, ["message"], task_id="sync-43")
        steps.delay(), members.delay()
        assert [job.get(30) for job in jobs] == ["named"] * 2
        expected = sorted(["first", "last", "member", "body", "named", "named", "message"] * times)
        until(lambda: sorted(ledger.values("each")) == expected)  # noqa: B023


@pytest.mark.stores("memory")
def test_a_message_that_rabbitmq_marks_as_redelivered_is_a_copy_if_the_store_has_its_like(local):
    for value, redelivered in ("a", True), ("a", True), ("a", False), ("a", True), ("b", True):
        adopt_message(local.engine, each.name, [value], {}, {"id": "x", "delivery_info": {"redelivered": redelivered}})
        local.drain()
    assert ledger.values("each") == ["a", "a", "b"]
