"""A failed flow goes on at the step that failed, when it is retried or sent again."""

import pytest

from celery_idem import Batch, IdempotentTask, RetryPolicy, chain, get_job, group, idempotent_task, step

from ..support import ledger
from ..support.faults import DAY
from ..support.tasks import broken, callback, echo
from .flow_tasks import brief, constant, opens_batch, pay

local_stores = pytest.mark.stores("memory", "redis", "postgres")


@idempotent_task(bind=True)
def descend(self, depth):
    raise self.replace(descend.si(depth - 1) if depth else broken.si("bottom"))


@local_stores
@pytest.mark.parametrize("how", ["retry the step", "retry the flow", "send the flow", "send the step"])
def test_a_flow_resumes_at_the_failed_step_even_after_a_month(local, how):
    flow = chain(brief.si("charge"), group(brief.si("sibling"), chain(broken.si("x"))), callback.s())
    job = flow.delay()
    local.drain()
    local.advance(30 * DAY)
    local.drain()
    ledger.set_flag("mended")
    step = get_job(ledger.read("broken")[0].id)
    {"retry the step": step.retry, "retry the flow": job.retry, "send the flow": flow.delay}.get(
        how, lambda: broken.delay("x")
    )()
    assert job.state == "STARTED"
    assert (local.drain(), job.get()) == (2, ["sibling", "x"])
    assert ledger.values("brief") == ["charge", "sibling"]


@local_stores
def test_a_step_whose_batch_failed_does_not_run_again_when_its_chain_is_resumed(local):
    job = chain(opens_batch.si("x"), echo.si("end")).delay()
    local.drain()
    local.advance(30 * DAY)
    local.drain()
    ledger.set_flag("mended")
    job.retry()
    local.drain()
    assert (job.get(), ledger.values("opened")) == ("end", ["x"])


@pytest.mark.stores("memory")
def test_a_retry_at_the_bottom_of_very_many_replacements_resumes_them_all(local):
    job = descend.delay(1100)
    local.drain()
    assert job.state == "FAILURE"
    ledger.set_flag("mended")
    broken.delay("bottom")
    local.drain()
    assert job.get() == "bottom"


@local_stores
def test_a_flow_that_was_resolved_stays_done_when_its_failed_step_runs_again(local):
    job = chain(broken.si("x"), echo.si("rest")).delay()
    local.drain()
    job.resolve("by hand")
    ledger.set_flag("mended")
    broken.delay("x")
    assert (local.drain(), job.get()) == (1, "by hand")


@local_stores
@pytest.mark.parametrize("padding", [0, 60])
@pytest.mark.parametrize("shape", [chain, group, lambda *steps: chain(group(chain(steps)))])
def test_a_flow_that_is_sent_again_revives_its_step_with_the_new_arguments(local, shape, padding):
    for card in ("expired", "new"):
        job = shape(pay.si(1, card), *map(echo.si, range(padding))).delay()
        local.drain()
    assert (ledger.values("pay"), job.state) == (["expired", "new"], "SUCCESS")


@local_stores
def test_an_undo_fits_the_call_that_ran_however_its_flow_is_sent_again(local):
    def send(card):
        chain(step(pay.si(1, card), undo=callback.si(card, "refund")), broken.si("ship")).delay()
        local.drain()

    send("expired")
    send("first")
    callback.pause()
    send("second")
    send("third")  # While the second is being undone.
    callback.resume()
    local.drain()
    assert ledger.values("pay")[1:] == ledger.values("refund") == ["first", "second", "third"]


@local_stores
@pytest.mark.parametrize("shape", [chain, group])
def test_a_failed_flow_that_is_sent_with_a_countdown_waits_for_it(local, shape):
    flow = shape(broken.si("a"), echo.si("b"))
    flow.delay()
    local.drain()
    ledger.set_flag("mended")
    job = flow.apply_async(countdown=DAY)
    local.drain()
    assert (job.state, ledger.values("broken")) == ("PENDING", ["a"])
    local.advance(DAY)
    local.drain()
    assert (job.state, ledger.values("broken")) == ("SUCCESS", ["a", "a"])


@idempotent_task(bind=True, ttl=0, retry=RetryPolicy(attempts=1))
def hands_on(self, how):
    ledger.note("hands on", how)
    if how == "replace":
        raise self.replace(broken.si("part"))
    with Batch() as batch:
        batch.add(echo.si(len(ledger.read("hands on"))))
    if not ledger.flag("mended"):
        raise ValueError(how)


@local_stores
@pytest.mark.parametrize("how", ["replace", "batch"])
def test_a_change_after_a_failure_runs_a_job_afresh_that_had_handed_work_on(local, how):
    job = chain(hands_on.si(how), constant.si("end")).delay()
    local.drain()
    ledger.set_flag("mended")
    hands_on.delay(how)
    local.drain()
    first, second = ledger.read("hands on")
    assert (job.state, first.key) == ("SUCCESS", second.key)


@local_stores
def test_a_change_during_a_replacement_that_fails_causes_one_more_run(local):
    broken.pause()
    hands_on.delay("replace")
    local.drain()
    hands_on.delay("replace")
    broken.resume()
    local.drain()
    assert len(ledger.read("hands on")) == 2


def test_a_step_is_not_repeated_when_the_large_result_that_it_takes_is_its_own(site, local):
    @site.app.task(base=IdempotentTask, shared=False, key="month")
    def report(*earlier, month):
        ledger.note("report", month)
        return "x" * 3000

    @site.app.task(base=IdempotentTask, shared=False, bind=True)
    def latest_report(self, month):
        return self.replace(report.si(month=month))

    # So many wait that the last is told in a commit of its own, which has not read the report's run.
    for number in range(10):
        chain(latest_report.si(1), echo.si(number)).delay()
    job = chain(latest_report.si(1), report.s(month=1)).delay()
    local.drain()
    assert (job.state, ledger.values("report")) == ("SUCCESS", [1])
