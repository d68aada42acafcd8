"""Without scopes, a call is never merged into a job that was sent with other headers of the project's."""

import re

import pytest
from celery import Celery, signals

from celery_idem import PER_CALL, Batch, KeyConflict, RetryPolicy, chain, current_job, find_jobs, group, idempotent_task
from celery_idem.model.headers import TRACING

from ..support import ledger
from ..support.site import ROOT
from ..support.tasks import add, echo

pytestmark = pytest.mark.stores("memory")
REFUSAL = r"header 'tenant'.*CELERY_IDEM\['scope'\]"


@idempotent_task(key=PER_CALL, bind=True)
def mail(self):
    ledger.write("mail", self.request.headers)


@idempotent_task(retry=RetryPolicy(wait=0))
def sender(name):
    mail.apply_async(headers={"attempt": current_job().attempt})
    if current_job().attempt == 1:
        raise ConnectionError


@idempotent_task
def poll(name):
    if not ledger.read("poll"):
        poll.delay(name)
    ledger.write("poll")


def batch(headers):
    with Batch("upload") as filling:
        filling.add(echo.s(1).set(headers=headers))


WAYS = {
    "task": lambda headers: echo.apply_async([1], headers=headers),
    "request key": lambda headers: echo.apply_async([1], headers=headers, idempotency_key="request"),
    "later step": lambda headers: chain(add.si(1, 1), group(echo.si(1).set(headers=headers))).delay(),
    "long chain": lambda headers: chain(echo.si(n) for n in range(60)).apply_async(headers=headers),
    "batch": batch,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_call_with_another_header_is_refused_by_name(local, way):
    for _ in ("waiting", "succeeded"):
        WAYS[way]({"tenant": "north"})
        with pytest.raises(KeyConflict, match=REFUSAL):
            WAYS[way]({"tenant": "south"})
        local.drain()
    assert ledger.values("echo").count(1) == 1


def test_a_header_that_a_signal_adds_counts(local):
    def add_tenant(headers, **_):
        headers["tenant"] = tenants.pop()

    tenants = ["south", "north"]
    signals.before_task_publish.connect(add_tenant)
    try:
        echo.delay(1)
        local.drain()
        with pytest.raises(KeyConflict, match=REFUSAL):
            echo.delay(1)
    finally:
        signals.before_task_publish.disconnect(add_tenant)


def test_a_plain_message_with_another_header_becomes_a_failed_job(local, site):
    for name in ("north", "south"):
        site.app.send_task(echo.name, [1], headers={"tenant": name})
        local.drain()
    [refused] = find_jobs(state="FAILURE")
    assert re.search(REFUSAL, str(refused.result))


@pytest.mark.parametrize("header", ["traceparent", "sentry-trace", "X-Request-ID", "correlation_id", "x-b3-spanid"])
def test_tracing_and_request_ids_do_not_count(local, header):
    assert echo.apply_async([1], headers={header: "a"}) == echo.apply_async([1], headers={header: "b"}) == echo.delay(1)


def test_the_docs_list_every_header_that_does_not_count():
    page = (ROOT / "docs/howto/tenants.md").read_text()
    assert [name for name in TRACING.split() if f"`{name}`" not in page] == []


@pytest.mark.parametrize("scope", [None, lambda: None], ids=["None", "function"])
def test_once_scope_is_set_headers_separate_nothing(local, scope):
    local.configure({"scope": scope})
    assert WAYS["task"]({"tenant": "north"}) == WAYS["task"]({"tenant": "south"})


def test_a_retried_senders_per_call_call_is_matched_whatever_its_headers(local):
    job = sender.delay("one")
    local.drain()
    assert job.successful()
    assert len(ledger.read("mail")) == 1


def test_a_job_may_send_its_own_key_without_its_headers(local):
    poll.apply_async(["one"], headers={"user": "ann"})
    assert (local.drain(), len(ledger.read("poll"))) == (2, 2)


def test_headers_that_an_app_adds_in_send_task_reach_the_job(local, site):
    class TenantApp(Celery):
        def send_task(self, name, args=None, kwargs=None, **options):
            options["headers"] = {**(options.get("headers") or {}), "tenant": tenant}
            return super().send_task(name, args, kwargs, **options)

    site.app.__class__, tenant = TenantApp, "north"
    mail.delay()
    chain(mail.si()).delay()
    assert local.drain() == 2
    assert [headers["tenant"] for headers in ledger.values("mail")] == ["north", "north"]
    assert echo(1) == echo.delay(1).get()
    tenant = "south"
    with pytest.raises(KeyConflict, match=REFUSAL):
        echo(1)
