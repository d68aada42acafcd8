"""Where workflows meet other features: scopes, tracing, limits, undos, transactions and outages."""

from contextvars import ContextVar

import pytest
from celery import current_task, signals
from django.db import transaction

from celery_idem import (
    Cancelled,
    FlowError,
    Limit,
    StoreUnavailable,
    chain,
    current_job,
    find_jobs,
    idempotent_task,
    remember,
    sleep,
    workflow,
)
from celery_idem.ops import workflows

from ..support import ledger
from ..support.faults import DAY, assert_consistent, assert_empties
from ..support.workflows import CardDeclined, charge, notify, paid, ran, refund, script, scripted, ship, start, step

memory = pytest.mark.stores("memory")
tenant = ContextVar("tenant", default=None)
in_line = step("in_line", limit=Limit(ordered=True))


@idempotent_task
def whose(number):
    return current_job().scope


@idempotent_task
def trace_of(number):
    return current_task.request.headers["traceparent"]


@memory
def test_each_tenant_has_its_own_workflow_steps_and_publications(local):
    local.configure({"scope": tenant.get})
    script["main"] = lambda: [paid.wait(1)["by"], whose(1), chain(whose.si(2)).delay().get()]
    jobs = {name: scripted.apply_async(["main"], scope=name) for name in ("a", "b", "c", None)}
    local.drain()
    paid.scoped("a").publish(1, by="name")
    reset = tenant.set("b")
    paid.publish(1, by="context")
    workflows.publish(local.engine, jobs["c"].id, '{"by": "operator"}')
    tenant.reset(reset)
    local.drain()
    assert [job.result for job in jobs.values()] == [["name", *"aa"], ["context", *"bb"], ["operator", *"cc"], None]


@memory
def test_a_tracer_sees_each_step_sent_once_from_inside_the_workflow(local):
    sent = []

    def inject(sender, headers, **_):
        sent.append(sender.rpartition(".")[2])
        headers["traceparent"] = f"{current_task.request.headers['traceparent']}/step" if current_task else "web"

    signals.before_task_publish.connect(inject)
    try:
        job = start(lambda: [trace_of(1), trace_of.delay(2).get(), chain(trace_of.si(3)).delay().get()])
        local.drain()
    finally:
        signals.before_task_publish.disconnect(inject)
    assert (job.get(), sent) == (["web/step"] * 3, ["scripted", *["trace_of"] * 3])


@memory
def test_a_handled_step_does_not_hold_its_line(local):
    def main():
        try:
            in_line(1)
        except CardDeclined:
            remember(ledger.set_flag, "break-in_line", False)
            return in_line(2)

    ledger.set_flag("break-in_line")
    job = start(main)
    local.drain()
    assert job.get() == 2


@workflow
def inner(number):
    try:
        ship(number)
        sleep(DAY)
    except Cancelled:
        refund(number)


@memory
def test_revoking_a_workflow_revokes_the_one_that_it_waits_for_and_both_handlers_run(local, site):
    def outer():
        try:
            inner(1)
        finally:
            notify("outer")

    job = start(outer)
    local.drain(), job.revoke(), local.drain()
    assert (ran(), find_jobs(state="REVOKED").count()) == (["ship", "refund", "notify"], 2)
    assert_consistent(local.engine.store)
    assert_empties(site, local)


@memory
def test_a_workflow_may_try_a_failed_workflow_again_at_once_or_later(local):
    def outer():
        for pause in (False, True, False):
            try:
                return inner(1) or "done"
            except CardDeclined:
                pause and sleep(DAY)
        return None

    ledger.set_flag("break-ship")
    job = start(outer)
    local.drain()
    ledger.set_flag("break-ship", False)
    for _ in range(2):
        local.advance(DAY + 1), local.drain()
    assert (job.get(), ran()) == ("done", ["ship"] * 3)
    assert len({entry.key for entry in ledger.read()}) == 1


@memory
def test_a_step_that_two_workflows_share_is_left_to_the_one_that_has_not_handled_it(local):
    def careful():
        try:
            charge(1)
        except CardDeclined:
            return notify("handled")

    ledger.set_flag("break-charge")
    handling, failing = start(careful, "careful"), start(lambda: charge(1), "plain")
    local.drain()
    ledger.set_flag("break-charge", False)
    find_jobs(task=charge, state="FAILURE").retry(), local.drain()
    assert (handling.get(), failing.get()) == ("handled", 1)


@memory
def test_many_workflows_can_wait_for_one_step(local):
    jobs = [start(lambda: charge.apply_async([1], countdown=10).get(), f"sharer {n}") for n in range(12)]
    local.drain(), local.advance(11), local.drain()
    assert ([job.get() for job in jobs], ran()) == ([1] * 12, ["charge"])


@pytest.mark.stores("postgres")
def test_a_send_that_needs_a_rewind_is_a_visible_failure_after_a_commit(local, site):
    def order():
        try:
            ship(1)
        finally:
            refund(1)

    ledger.set_flag("break-ship")
    start(order), local.drain()
    with transaction.atomic(site.alias):
        again = scripted.delay("main")
    local.drain()
    assert (type(again.result), ran()) == (FlowError, ["ship", "refund"])
    again.retry(), local.drain()
    assert ran() == ["ship", "refund"]


@memory
def test_an_outage_inside_remember_puts_the_pass_off(local):
    def unreachable():
        if not ledger.flag("back"):
            raise StoreUnavailable
        return "back"

    def main():
        try:
            return remember(unreachable)
        except Exception:
            return refund(1)

    job = start(main)
    local.drain()
    ledger.set_flag("back")
    local.advance(2), local.drain()
    assert (job.get(), ran()) == ("back", [])
