"""What `Batch` and `delay_many` promise, on every store."""

import uuid
from contextlib import suppress

import pytest
from django.db import transaction

from celery_idem import (
    PER_CALL,
    Batch,
    Cancelled,
    FlowError,
    IdemError,
    IdempotentTask,
    InProgress,
    KeyConflict,
    RetryPolicy,
    chain,
    current_job,
    find_jobs,
    group,
    idempotent_task,
)
from celery_idem.api import job
from celery_idem.runtime.outbox import Delivery
from celery_idem.runtime.sweeper import sweep

from ..support import ledger
from ..support.tasks import add, broken, callback, echo, flaky

TWICE = RetryPolicy(attempts=2, wait=1, max_wait=1)
bodies = {}


@idempotent_task(retry=TWICE)
def perform(name):
    """Runs what the test has put into `bodies`."""
    return bodies[name]()


@idempotent_task(key=PER_CALL)
def mail(to):
    ledger.note("mail", to)


@idempotent_task(ttl=0)
def reindex(name):
    ledger.note("reindex", name)


def doing(body):
    bodies[name := uuid.uuid4().hex] = body
    return perform.si(name)


def hooks(prefix=""):
    return {f"on_{name}": callback.s(prefix + name) for name in ("success", "complete", "failure")}


def fired(prefix=""):
    return [len(ledger.read(prefix + name)) for name in ("success", "complete", "failure")]


def counts(batch):
    status = batch.job.status
    return tuple(status[name] for name in ("total", "succeeded", "failed", "cancelled", "closed"))


def settle(local):
    for _ in range(4):
        local.drain()
        local.advance(2)


def test_members_run_while_the_block_is_open_and_callbacks_wait_for_its_end(local):
    with Batch(**hooks()) as batch:
        batch.add(echo.si(n) for n in range(3))
        batch.add([echo.si(2), echo.si(3), echo.si(3)])
        local.drain()
        assert (counts(batch), fired()) == ((4, 4, 0, 0, False), [0, 0, 0])
    local.drain()
    status = {"id": batch.job.id, "total": 4, "succeeded": 4, "failed": 0, "cancelled": 0, "closed": True}
    assert ledger.values("success") == ledger.values("complete") == [status]
    assert (batch.job.get(), fired(), ledger.values("echo")) == (status, [1, 1, 0], [0, 1, 2, 3])
    with pytest.raises(IdemError, match="inside its `with` block"):
        batch.add(echo.si(4))


def test_empty_batches_complete_and_each_has_its_own_callbacks(local):
    for _ in range(2):
        with Batch(**hooks()):
            pass
    local.drain()
    assert fired() == [2, 2, 0]


@pytest.mark.parametrize("whole", [False, True])
def test_after_failed_members_are_retried_only_on_success_runs(local, whole):
    with Batch(**hooks()) as batch:
        batch.add([broken.si("a"), echo.si(1), flaky.si("f", 2), broken.si("b")])
        local.drain()
        assert fired() == [0, 0, 1]
    settle(local)
    assert (counts(batch), fired(), batch.job.state) == ((4, 2, 2, 0, True), [0, 1, 1], "FAILURE")
    failed = list(batch.job.members(state="FAILURE"))
    assert [(m.args, repr(m.result)) for m in failed] == [(["a"], "ValueError('a')"), (["b"], "ValueError('b')")]

    local.advance(8 * 86400)
    local.drain()
    for mended in (False, True):
        ledger.set_flag("mended", mended)
        for target in [batch.job] if whole else failed:
            assert fired() == [0, 1, 1]
            assert target.retry()
            local.drain()
    assert (counts(batch), fired(), batch.job.state) == ((4, 4, 0, 0, True), [1, 1, 1], "SUCCESS")
    assert ledger.values("echo") == [1]


def test_a_block_that_raises_is_continued_under_its_key(local):
    def rows(count):
        yield from (member for n in range(count) for member in (echo.si(n), mail.si("same")))
        if count < 4:
            raise OSError("the file ends")

    with pytest.raises(OSError), Batch("import", **hooks()) as batch:
        batch.add(rows(2))
    local.drain()
    assert (counts(batch), fired()) == ((4, 4, 0, 0, False), [0, 0, 1])
    with pytest.raises(FlowError, match="left open"):
        batch.job.get()
    batch.job.retry()
    assert (batch.job.state, fired()) == ("FAILURE", [0, 0, 1])

    for _ in range(2):
        with Batch("import", **hooks()) as batch:
            batch.add(rows(4))
        local.drain()
        assert (counts(batch), fired()) == ((8, 8, 0, 0, True), [1, 1, 1])
    assert (ledger.values("echo"), len(ledger.read("mail"))) == ([0, 1, 2, 3], 4)
    with pytest.raises(KeyConflict), Batch("import") as batch:
        batch.add(echo.si("new"))
    assert batch.job.state == "SUCCESS"


def test_a_finished_batch_takes_no_new_members_even_while_it_is_retried(local):
    with Batch("key") as batch:
        batch.add(broken.si("a"))
    local.drain()
    with pytest.raises(KeyConflict), Batch("key") as again:
        batch.job.retry()
        again.add(echo.si("half"))


def test_a_second_opener_is_refused_also_in_a_transaction(local, site):
    with Batch("key", **hooks()) as batch:
        with pytest.raises(InProgress), Batch("key"):
            pass
        with pytest.raises(InProgress), transaction.atomic(site.alias), Batch("key"):
            pass
        batch.add(echo.si(1))
    local.drain()
    assert fired() == [1, 1, 0]


def test_a_producer_that_lost_its_lease_can_neither_add_nor_close(local):
    with pytest.raises(InProgress, match="lost its lease"), Batch("key", **hooks()) as first:
        first.add(echo.si(1))
        local.advance(31)
        local.drain()
        second = Batch("key").__enter__()
        with pytest.raises(InProgress, match="lost its lease"):
            first.add(echo.si(2))
    assert counts(second) == (1, 1, 0, 0, False)
    second.__exit__(None, None, None)
    local.drain()
    assert fired() == [1, 1, 1]


def test_a_retried_job_continues_each_of_its_batches_and_repeats_no_member(local):
    def body():
        for name in ("a", "b"):
            with Batch(on_success=chain(callback.s("success"), reindex.si("after"))) as batch:
                batch.add([mail.si(name), mail.si(name), chain(mail.si("step"), reindex.si(name))])
                if name == "b" and current_job().attempt == 1:
                    raise OSError
                batch.add(echo.si(name))

    flow = chain(doing(body), echo.si("next")).delay()
    settle(local)
    assert flow.get() == "next"
    assert sorted(ledger.values("mail")) == ["a", "a", "b", "b", "step", "step"]
    assert ([status["total"] for status in ledger.values("success")], ledger.values("echo")) == (
        [4, 4],
        ["a", "b", "next"],
    )


@pytest.mark.parametrize("swallowed", [False, True])
def test_a_batch_fails_when_its_job_ends_without_closing_it(local, swallowed):
    def body():
        with suppress(*[OSError] * swallowed), Batch(**hooks()) as batch:
            opened.append(batch)
            batch.add(echo.si(1))
            raise OSError

    opened = []
    flow = chain(doing(body), echo.si("next")).delay()
    settle(local)
    assert (flow.state, opened[0].job.state, fired()) == ("FAILURE", "FAILURE", [0, 0, 1])
    assert ledger.values("echo") == [1]


def test_members_may_be_flows_add_members_and_open_batches(local):
    def opens():
        with Batch(**hooks("inner ")) as inner:
            inner.add(broken.si("deep"))
        return "opened"

    def adds():
        current_job().batch.add([mail.si("child"), opener])
        if current_job().attempt == 1:
            raise OSError

    opener = doing(opens)
    with Batch(**hooks()) as batch:
        batch.add([chain(add.si(1, 2), add.s(3)), chain(echo.si(0), group(doing(adds)))])
    settle(local)
    assert (counts(batch), fired(), fired("inner ")) == ((4, 3, 1, 0, True), [0, 1, 1], [0, 1, 1])
    (member,) = batch.job.members(state="FAILURE")
    assert (member.name, member.args, member.state) == (perform.name, list(opener.args), "FAILURE")
    ledger.set_flag("mended")
    assert member.retry()
    assert member.state == "STARTED"
    local.drain()
    assert (member.result, fired(), fired("inner ")) == ("opened", [1, 1, 1], [1, 1, 1])
    assert (next(batch.job.members()).result, ledger.values("mail")) == (6, ["child"])


def test_a_member_that_lost_its_lease_cannot_add(local):
    def body():
        batch = current_job().batch
        if current_job().attempt == 1:
            local.advance(31)
            sweep(local.engine, lambda phase: True)
            try:
                batch.add(echo.si("zombie"))
            except InProgress:
                ledger.write("refused")

    with Batch(**hooks()) as batch:
        batch.add(doing(body))
    local.drain()
    assert (counts(batch), fired(), len(ledger.read("refused"))) == ((1, 1, 0, 0, True), [1, 1, 0], 1)


def test_a_member_that_ends_while_the_block_closes_is_not_missed(local, monkeypatch):
    commit = local.engine.store.commit

    def after_the_members(change):
        monkeypatch.setattr(local.engine.store, "commit", commit)
        local.drain()
        return commit(change)

    with Batch(**hooks()) as batch:
        batch.add([echo.si(1), doing(lambda: current_job().batch.add(echo.si(2)))])
        monkeypatch.setattr(local.engine.store, "commit", after_the_members)
    local.drain()
    assert (counts(batch), fired()) == ((3, 3, 0, 0, True), [1, 1, 0])


@pytest.mark.stores("postgres", "mariadb", "sqlite")
def test_what_an_atomic_member_adds_is_awaited(local, site):
    @site.app.task(base=IdempotentTask, shared=False, atomic=True)
    def parent():
        current_job().batch.add(echo.si("child"))

    with Batch(**hooks()) as batch:
        batch.add(parent.si())
    local.drain()
    assert [status["total"] for status in ledger.values("success")] == [2]
    assert ledger.values("echo") == ["child"]


def test_a_batch_follows_its_transaction(local, site):
    with suppress(OSError), transaction.atomic(site.alias):
        with Batch("key", **hooks()) as batch:
            batch.add(echo.si("rolled back"))
        raise OSError
    with transaction.atomic(site.alias):
        for _ in range(2):  # As two requests would, neither of which sees the other's batch.
            with Batch("key", **hooks()) as batch:
                batch.add(mail.si("once"))
        assert batch.job.state == "PENDING"
    local.drain()
    assert (ledger.values("echo"), ledger.values("mail"), fired()) == ([], ["once"], [1, 1, 0])


def test_a_block_in_the_outbox_closes_however_slowly_it_is_delivered(local, site, monkeypatch):
    def slowly(*entry, deliver=Delivery.deliver):
        delivered = deliver(*entry)
        local.advance(86400)
        sweep(local.engine, lambda phase: True)
        states.append(local.engine.read(batch.job.id).state)
        return delivered

    states = []
    with transaction.atomic(site.alias):
        with Batch(**hooks()) as batch:
            batch.add(echo.si(1))
            batch.add(echo.si(2))
        monkeypatch.setattr(Delivery, "deliver", slowly)
    local.drain()
    assert "FAILURE" in states
    assert (counts(batch), batch.job.state) == ((2, 2, 0, 0, True), "SUCCESS")


def test_revoking_stops_the_waiting_members_that_nobody_else_sent(local, monkeypatch):
    monkeypatch.setattr("celery_idem.machine.members.PAGE", 2)
    with Batch("key", **hooks()) as batch:
        batch.add(echo.si("done"))
        local.drain()
        batch.add(echo.si(n) for n in range(5))
    echo.delay(4)
    assert batch.job.revoke()
    local.drain()
    assert (batch.job.state, counts(batch), fired()) == ("REVOKED", (6, 1, 0, 5, True), [0, 1, 0])
    assert ledger.values("echo") == ["done", 4]
    with pytest.raises(Cancelled), Batch("key"):
        pass
    batch.job.retry()
    local.drain()
    assert (counts(batch), fired(), len(ledger.read("echo"))) == ((6, 6, 0, 0, True), [1, 1, 0], 6)


def test_a_batch_revoked_while_open_stops_its_producer_and_never_completes(local):
    def body():
        with Batch(**hooks()) as batch:
            opened.append(batch)
            batch.add(echo.si(1))
            batch.job.revoke()
            batch.add(echo.si(2))

    opened = []
    producer = doing(body).delay()
    settle(local)
    assert isinstance(producer.result, Cancelled)
    opened[0].job.retry()
    local.drain()
    assert (opened[0].job.state, fired()) == ("FAILURE", [0, 0, 1])


def test_a_member_whose_key_has_other_arguments_fails_and_stays_failed(local):
    with Batch(**hooks()) as batch:
        batch.add(echo.si(n).set(idempotency_key="one") for n in (1, 2))
    for _ in range(2):
        local.drain()
        assert (counts(batch), ledger.values("echo")) == ((2, 1, 1, 0, True), [1])
        assert isinstance(batch.job.result, KeyConflict)
        batch.job.retry()


def test_members_are_read_a_page_at_a_time_and_status_in_one_read(local, monkeypatch):
    monkeypatch.setattr(job, "PAGE", 3)
    with Batch() as batch:
        batch.add(broken.si(n) if n % 2 else echo.si(n) for n in range(14))
        batch.add(echo.si("later").set(countdown=60))
    local.drain()
    read, reads = local.engine.store.read, []
    monkeypatch.setattr(local.engine.store, "read", lambda ids: reads.append(len(ids)) or read(ids))
    assert batch.job.status["failed"] == 7
    assert next(batch.job.members(state="FAILURE")).args == [1]
    assert reads == [1, 1, 3]
    assert [member.args[0] for member in batch.job.members()] == [*range(14), "later"]
    assert [member.args[0] for member in batch.job.members("FAILURE")] == list(range(1, 14, 2))
    assert [(member.args[0], member.status) for member in batch.job.members("PENDING")] == [("later", "PENDING")]
    with pytest.raises(ValueError, match="not a state"):
        batch.job.members("FAILED")


def test_delay_many_counts_new_jobs_and_keeps_what_came_before_a_bad_row(local):
    add.delay(0, 0)
    assert add.delay_many((n % 3, 0) for n in range(5)) == 2
    assert add.delay_many([]) == 0
    assert mail.delay_many([("a",), ("a",)]) == 2
    with pytest.raises(TypeError):
        add.delay_many([(7, 0), (8,), (9, 0)])
    local.drain()
    assert ([x for x, _ in ledger.values("add")], ledger.values("mail")) == ([0, 1, 2, 7], ["a", "a"])


def test_a_flow_with_a_key_is_sent_once_whatever_its_steps_keys(local):
    def send(key, to="a"):
        return chain(mail.si(to), group(mail.si(to), reindex.si(to))).apply_async(idempotency_key=key)

    assert [send("one").duplicate, send("one").duplicate] == [False, True]
    local.drain()
    assert send("one").duplicate
    with pytest.raises(KeyConflict):
        send("one", "b")
    send("two")
    local.drain()
    assert (len(ledger.read("mail")), len(ledger.read("reindex"))) == (4, 2)


def test_a_revoked_member_lets_its_batch_complete_but_not_succeed(local):
    with Batch(**hooks()) as batch:
        batch.add([echo.si(1), echo.si(2)])
    next(batch.job.members()).revoke()
    local.drain()
    assert (counts(batch), fired(), batch.job.state) == ((2, 1, 0, 1, True), [0, 1, 1], "FAILURE")


@pytest.mark.parametrize("in_job", [False, True])
def test_a_block_that_adds_in_transactions_of_its_own_keeps_its_lease(local, site, in_job):
    def body():
        with Batch(**hooks()) as batch:
            for row in range(3):
                with suppress(OSError), transaction.atomic(site.alias):
                    batch.add(echo.si(row))
                    if row == 1:
                        raise OSError
            batch.add(echo.si(3))

    bodies["rows"] = body
    (perform.si("rows").delay if in_job else body)()
    local.drain()
    assert (sorted(ledger.values("echo")), fired()) == ([0, 2, 3], [1, 1, 0])


@pytest.mark.stores("memory")
@pytest.mark.parametrize("option", ["link", "link_error"])
def test_delay_many_refuses_a_link_instead_of_dropping_it(local, option):
    with pytest.raises(TypeError, match=option):
        echo.delay_many([(1,)], **{option: callback.s()})
    assert local.drain() == 0


def test_a_chain_goes_on_from_a_resolved_step_that_left_its_batch_open(local):
    def fill():
        with Batch() as batch:
            batch.add(echo.s(1))
            raise ValueError("halfway")

    bodies["fill"] = fill
    flow = chain(perform.si("fill"), echo.s()).delay()
    local.drain()
    next(flow.members()).resolve("by hand")
    local.drain()
    assert flow.get() == "by hand"


def test_a_retried_chain_waits_anew_for_batches_once_its_wait_was_forgotten(local):
    def fill():
        with Batch() as batch:
            batch.add(broken.s("row"))

    bodies["fill"] = fill
    flow = chain(perform.si("fill"), echo.si("done")).delay()
    local.drain()
    assert find_jobs(task="celery_idem.batch_wait").forget() == 1
    ledger.set_flag("mended")
    flow.retry()
    local.drain()
    assert (flow.get(), ledger.values("broken")) == ("done", ["row", "row"])


def test_a_batch_ends_when_one_commit_ends_its_last_member_and_has_a_chain_await_it(local):
    def fill():
        with Batch() as batch:
            batch.add(echo.s(1))

    bodies["fill"] = fill
    flow = chain(echo.si(1), perform.si("fill"), add.si(1, 2)).delay()
    perform("fill")
    local.drain()
    assert flow.get() == 3


@pytest.mark.stores("memory")
def test_rows_given_in_place_of_calls_are_refused_with_the_right_spelling(local):
    with pytest.raises(TypeError, match=r"task.si\(1\)"), Batch() as batch:
        batch.add([{"task": "wash up"}])
    with pytest.raises(TypeError, match=r"delay_many\(\(value,\)"):
        echo.delay_many([1, 2])
