"""What operators are told: counts, why a job waits, masked values, signals, log lines and metrics."""

import logging
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

import msgspec
import pytest
from celery import Celery
from prometheus_client import CollectorRegistry, generate_latest

from celery_idem import Batch, chain, current_job, find_jobs, group, idempotent_task, signals, step
from celery_idem.model.masking import MASK
from celery_idem.ops import details, lists, overview, search
from celery_idem.ops.causes import causes
from celery_idem.ops.masks import Masks
from celery_idem.ops.overview import Overview
from celery_idem.prometheus import JobCollector
from celery_idem.runtime.engine import Engine
from celery_idem.stores import Change, Write

from ..api.test_queries import hopeless, limited
from ..support.incident import CAUSE, charge, log_in, wire
from ..support.tasks import add, broken, echo, flaky

in_memory = pytest.mark.stores("memory")


@idempotent_task
def look_around():
    engine = Engine.of()
    return [Overview(engine).stalled, report(current_job()).job.when]


@idempotent_task(bind=True)
def replaced(self, name):
    return self.replace(broken.si(name))


@idempotent_task
def opener(name):
    with Batch() as batch:
        batch.add(hopeless.si(name))


def report(job):
    return details.details(Engine.of(), job.id)[1]


def numbers(tally):
    return {state: count.number for state, count in tally.counts.items() if count.number}


def test_the_overview_counts_by_state_queue_task_and_error(local):
    charge.delay_many([(1,), (2,), (3,)])
    broken.delay("a"), hopeless.delay(1), echo.delay(1)
    local.drain()
    local.advance(400)
    echo.delay(2)
    local.drain()
    echo.apply_async([3], queue="low"), echo.apply_async([4], countdown=9999)
    wire.pause()
    local.advance(200)

    seen = Overview(local.engine)
    assert numbers(seen.total) == {"PENDING": 2, "RETRY": 1, "SUCCESS": 2, "FAILURE": 4}
    assert {queue.name: sum(numbers(queue).values()) for queue in seen.queues} == {"celery": 5, "critical": 3, "low": 1}
    assert {task.name: numbers(task) for task in seen.tasks}[echo.name] == {"PENDING": 2, "SUCCESS": 2}
    assert 200 <= seen.total.oldest < 260
    assert seen.paused == [wire.name]
    assert {cause.messages[0].text: cause.count.number for cause in causes(seen)} == {
        f"GatewayDown: {CAUSE}": 3,
        "ValueError: a": 1,
        "ConnectionError: 1": 1,
    }
    assert causes(seen)[0].task == charge.name
    window, bars = seen.chart()
    assert (window, sum(bar.succeeded for bar in bars), sum(bar.failed for bar in bars)) == (3600, 2, 4)
    assert [(bar.succeeded, bar.failed) for bar in bars if bar.succeeded][-1] == (1, 0)
    assert seen.problems() == ["No worker is taking jobs from the queue low."]
    assert seen.problems(max_wait=100, max_failed=3)[1:] == [
        f"A job has waited for {seen.total.waited}.",
        "Failed jobs: 4.",
    ]
    assert len(seen.problems(max_wait=500, max_failed=4)) == 1
    echo.pause()
    assert Overview(local.engine).problems(max_wait=100) == []


@pytest.mark.stores("postgres")
def test_a_count_that_was_cut_short_says_so_and_the_chart_stays_exact(local, monkeypatch):
    monkeypatch.setattr(overview, "CAP", 5)
    echo.delay_many((n,) for n in range(8))
    local.drain()
    local.advance(1200)
    echo.delay("recent")
    local.drain()
    seen = Overview(local.engine)
    assert str(seen.total.counts["SUCCESS"]) == "5+"
    window, bars = seen.chart()
    assert (window, sum(bar.succeeded for bar in bars)) == (600, 1)


@in_memory
def test_a_queue_with_a_backlog_is_not_stalled_while_a_job_runs(local):
    first = look_around.delay()
    look_around.delay()
    local.advance(100)
    assert Overview(local.engine).stalled == ["celery"]
    local.drain()
    assert first.get() == [[], "running"]


def test_a_waiting_job_says_why(local):
    backing_off = hopeless.delay(1)
    local.drain()
    held = [limited.delay(n) for n in range(4)][-1]
    first, second, later = echo.delay(1), echo.delay(2), echo.apply_async([3], countdown=7500)
    charge.pause()
    for job, why in [
        (backing_off, "backing off, and is tried again in 16 min"),
        (held, "under a limit: 3 at a time"),
        (first, "next for a free worker"),
        (second, "behind 1 job."),
        (later, "due in 2 h"),
        (charge.delay(1), "pay.charge is paused"),
        (chain(add.si(1, 1), add.si(2, 2)).delay(), "step 1 of 2"),
        (group(add.si(1, 1), add.si(3, 3)).delay(), "2 of its 2 members"),
    ]:
        assert why in report(job).why
    local.advance(100)
    assert report(first).why == "No worker is taking jobs from the queue celery."


def test_each_attempt_has_its_time_worker_and_traceback(local):
    job = flaky.delay("a", 2)
    for _ in range(3):
        local.drain()
        local.advance(5)
    found = report(job)
    assert [attempt.error for attempt in found.history] == ["ConnectionError: a"] * 2 + [""]
    assert ["in flaky" in attempt.traceback for attempt in found.history] == [True, True, False]
    assert found.history[0].ended < found.history[1].ended < found.history[2].ended
    assert all(attempt.worker for attempt in found.history)
    assert (found.job.arguments, found.result) == ("name='a', failures=2", "'a'")


def test_a_flow_of_any_size_is_drawn_round_its_failure(local):
    wide = group(*(echo.si(n) for n in range(300)), broken.si("last"))
    flow = chain(
        *(add.si(n, n) for n in range(30)), wide, group(echo.si("x"), echo.si("y")), *(add.si(n, 99) for n in range(30))
    ).delay()
    local.drain()
    tree = report(flow).tree
    assert [node.state for node in tree.members] == ["SUCCESS"] * 5 + ["FAILURE"] + ["UNSENT"] * 4
    assert (tree.earlier, tree.later) == (25, 27)
    failed, unsent = tree.members[5:7]
    assert (failed.members[-1].task, failed.members[-1].state, failed.later) == (broken.name, "FAILURE", 291)
    assert [node.task for node in unsent.members] == [echo.name] * 2
    assert report(failed.members[-1]).sender.id == failed.id


@in_memory
def test_undone_replaced_and_batch_opening_steps_are_explained(local):
    undoing = chain(step(add.si(1, 1), undo=hopeless.si("undo")), broken.si("a")).delay()
    replacing, opening = replaced.delay("b"), chain(opener.si("c"), echo.si("after")).delay()
    local.drain()
    assert all(report(job).job.id == job.id for job in find_jobs())
    assert report(undoing).why == "It waits for a step to be undone."
    assert [node.state for node in report(undoing).tree.members] == ["SUCCESS", "FAILURE"]
    assert report(next(undoing.members())).undo.task == hopeless.name
    assert (report(replacing).job.arguments, report(replacing).tree.members[0].task) == ("name='b'", broken.name)
    first = report(opening).tree.members[0]
    assert (first.task, first.state) == (opener.name, "SUCCESS")
    assert report(opening).why == "It waits for the batches that step 1 of 2 opened."
    assert [batch.state for batch in report(first).batches] == ["STARTED"]


@in_memory
def test_secrets_show_nowhere_and_cannot_be_searched_for(local):
    options = {"headers": [["Authorization", "Basic c2VjcmV0"]], "db": {"url": "postgres://app:pg-pass@db/x"}}
    jobs = [
        log_in.delay("ok", "hunter2", options),
        log_in.delay("bob", password="hunter2"),
        log_in.delay("large", "hunter2", {"padding": "x" * 50_000}),
        log_in.apply_async(["hidden-user", "hunter2", 1234], argsrepr="(<withheld>, 1234)"),
        chain(echo.si(1), group(log_in.si("ann", "hunter2"), echo.si(2))).delay(),
        group(log_in.si("ok", "hunter2")).delay(),
        chain(log_in.si("ok", "hunter2")).delay(),
        chain(chain(step(echo.si(3), undo=log_in.si("undoer", "hunter2")), broken.si("step")), echo.si(4)).delay(),
    ]
    with Batch() as batch:
        batch.add(log_in.si("eve", "hunter2"))
    local.drain()
    everything = [*map(report, find_jobs()), causes(Overview(local.engine))]
    text = msgspec.json.encode(everything).decode()
    assert [s for s in ("hunter2", "tok-31337", "c2VjcmV0", "pg-pass", "hidden-user") if s in text] == []
    assert report(jobs[1]).job.arguments == f"user='bob', password={MASK}"
    assert report(jobs[3]).job.arguments == "(<withheld>, 1234)"
    assert report(batch.job).job.error == f"PermissionError: eve cannot log in with {MASK}"
    assert search.searched(find_jobs(), "hunter2").count() == 0
    assert [jobs[0] in search.searched(find_jobs(), jobs[0].id[:size]) for size in (7, 8)] == [False, True]
    assert list(search.searched(find_jobs(), "user='bob'")) == [jobs[1]]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("GET /pay?order=1&api_key=abc&x=2", f"GET /pay?order=1&api_key={MASK}&x=2"),
        ("url=https://host/?token=abc", f"url=https://host/?token={MASK}"),
        ("""{"cardNumber": "4242 4242", "author": "x"}""", f"""{{"cardNumber": {MASK}, "author": "x"}}"""),
        ("redis://:abc@host:6379 Bearer xyz", f"redis://:{MASK}@host:6379 Bearer {MASK}"),
        ("KeyError: 'shipping' at http://host:80/a keyword=1", "KeyError: 'shipping' at http://host:80/a keyword=1"),
    ],
)
def test_named_secrets_are_masked_inside_text(text, shown):
    assert Masks().text(text) == shown


@in_memory
@pytest.mark.parametrize("secret", [UUID(int=0x73737373), Decimal(73737373), "7373" * 3000], ids=type)
def test_an_error_repeats_no_secret_whatever_its_type_or_length(local, secret):
    job = log_in.delay("bob", secret)
    local.drain()
    found = report(job)
    assert MASK in found.job.error and "7373" not in found.job.error + found.traceback


def test_a_damaged_job_can_still_be_listed_and_read(local):
    job = echo.delay(1)
    record = job.snapshot
    row = local.engine.store.read([job.id])[job.id]
    local.engine.store.commit(Change("v", [Write(job.id, row.version, record.index, record.due, "", "2{oops")]))
    assert report(job).job.error.startswith("DamagedRecord")
    assert [lists.line(local.engine, run).id for run in lists.first(find_jobs())[0]] == [job.id]


@pytest.fixture
def heard():
    events = []

    def receiver(signal, sender, job_id, error=None, **_):
        events.append(SimpleNamespace(name=signal.name, task=sender, id=job_id, error=type(error).__name__))

    watched = (signals.job_merged, signals.job_retried, signals.job_failed, signals.job_recovered)
    for signal in watched:
        signal.connect(receiver)
    yield events
    for signal in watched:
        signal.disconnect(receiver)


def test_each_turn_in_a_jobs_life_sends_one_signal_and_logs_its_id(local, heard, caplog):
    caplog.set_level(logging.INFO, "celery_idem")
    local.crash(echo)
    jobs = [add.delay(1, 2), hopeless.delay(1), broken.delay("a"), echo.delay(1)]
    add.delay(1, 2)
    local.drain()
    assert sorted((e.name, e.task, e.id, e.error) for e in heard) == [
        ("job_failed", broken.name, jobs[2].id, "ValueError"),
        ("job_merged", add.name, jobs[0].id, "NoneType"),
        ("job_recovered", echo.name, jobs[3].id, "WorkerLostError"),
        ("job_retried", hopeless.name, jobs[1].id, "ConnectionError"),
    ]
    lines = [record for record in caplog.records if hasattr(record, "job_id")]
    assert sorted(line.job_id for line in lines) == sorted(job.id for job in jobs)
    assert all(f"[{line.job_id}]" in line.getMessage() for line in lines)


def test_metrics_report_the_store(local):
    registry = CollectorRegistry(auto_describe=True)
    registry.register(JobCollector())
    charge.delay(1), echo.delay(1)
    local.drain()
    echo.apply_async([2], queue="low"), echo.apply_async([3], queue="low", priority=1)
    wire.pause()
    local.advance(100)

    def value(name, **labels):
        return registry.get_sample_value(f"celery_idem_{name}", labels)

    assert value("up") == value("task_paused", task=wire.name) == value("queue_stalled", queue="low") == 1
    assert value("task_paused", task=echo.name) == value("queue_stalled", queue="celery") == 0
    assert [value("jobs", task=echo.name, queue=queue, state="PENDING") for queue in ("low", "celery")] == [2, 0]
    assert value("failed_jobs", task=charge.name, error="GatewayDown") == 1
    assert 100 <= value("oldest_waiting_seconds", task=echo.name, queue="low") < 160
    assert value("recent_jobs", task=echo.name, queue="celery", state="SUCCESS") == 1
    local.advance(300)
    assert value("recent_jobs", task=echo.name, queue="celery", state="SUCCESS") == 0


def test_metrics_say_when_the_store_is_away(tmp_path):
    app = Celery(set_as_current=False, fixups=[])
    app.conf.idem = {"store": f"unix://{tmp_path}/nobody.sock"}
    registry = CollectorRegistry(auto_describe=True)
    registry.register(JobCollector(app))
    assert [line for line in generate_latest(registry).split(b"\n") if line[:1] not in b"#"] == [b"celery_idem_up 0.0"]
