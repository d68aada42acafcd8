"""What a checkpoint saves, and what that does to a job's later attempts."""

from decimal import Decimal

import pytest
from celery import Task, signals
from django.db import transaction

from celery_idem import PER_CALL, BadArguments, Batch, Cancelled, RetryPolicy, current_job, idempotent_task, workflow
from celery_idem.errors import IdemError, StoreUnavailable
from celery_idem.runtime import checkpoints

from ..support import ledger
from ..support.faults import intercepted
from ..support.tasks import echo

pytestmark = pytest.mark.stores("memory")
TWICE = RetryPolicy(attempts=2, wait=0)


@idempotent_task(key=PER_CALL)
def ping():
    ledger.note("ping")


@pytest.fixture
def task(local, site):
    def declare(body, **options):
        return idempotent_task(shared=False, name=f"{body.__name__}-{site.name}", **{"retry": TWICE, **options})(body)

    return declare


@pytest.mark.stores("memory", "redis", "postgres", "mariadb", "sqlite")
@pytest.mark.parametrize("padding", [0, 3000])
def test_a_job_that_moves_on_never_runs_out_of_attempts(local, task, padding):
    def export():
        job = current_job()
        page = job.cursor["page"] + 1 if job.cursor else 0
        ledger.note("page", page)
        job.checkpoint({"page": page, "token": "x" * padding}, done=page + 1, total=6)
        assert (job.cursor["page"], job.attempt) == (page, 1)
        if page < 5:
            raise ConnectionError

    job = task(export).delay()
    assert job.progress is None
    local.drain()
    assert (job.state, job.progress, ledger.values("page")) == ("SUCCESS", {"done": 6, "total": 6}, [*range(6)])


def test_a_new_cursor_resets_the_counts_of_crashes_and_of_celerys_retries(local, task):
    def crashing():
        current_job().checkpoint((current_job().cursor or 0) + 1)

    def retrying(self):
        crashing()
        if current_job().cursor < 5:
            raise self.retry(countdown=0, max_retries=1)

    for _ in range(5):
        local.crash(crashes := task(crashing))
    jobs = crashes.delay(), task(retrying, bind=True).delay()
    assert (local.drain(), [job.state for job in jobs]) == (11, ["SUCCESS", "SUCCESS"])


@pytest.mark.parametrize("cursors", [[0], [1, 2, 3]])
def test_a_job_that_always_fails_at_the_same_cursor_runs_out_of_attempts(local, task, cursors):
    def stuck():
        for cursor in cursors:
            current_job().checkpoint(cursor)
        raise ConnectionError

    job = task(stuck).delay()
    assert (local.drain(), job.state) == (2, "FAILURE")


def test_per_call_sends_are_matched_from_the_cursor_on(local, task):
    def pings():
        for page in range(current_job().cursor or 0, 3):
            ping.delay()
            if page == 1 and not ledger.flag("failed"):
                ledger.set_flag("failed")
                raise ConnectionError
            current_job().checkpoint(page + 1)

    task(pings).delay()
    local.drain()
    assert len(ledger.read("ping")) == 3


@pytest.mark.parametrize("handling", ["none", "return", "retry"])
def test_a_revoked_job_stops_at_its_checkpoint_and_a_retry_goes_on_from_there(local, task, handling):
    def export(self):
        job = current_job()
        try:
            for row in range(job.cursor or 0, 4):
                ledger.note("row", row)
                if row == 1:
                    job.revoke()
                job.checkpoint(row + 1, done=row + 1)
        except Cancelled as error:
            if handling != "return":
                raise self.retry(exc=error) if handling == "retry" else error from None

    def failed(**_):
        ledger.write("failed")

    local.configure(result_backend="cache+memory://")
    signals.task_failure.connect(failed)
    job = task(export, bind=True).delay()
    local.drain()
    assert (job.state, job.progress, ledger.read("failed")) == ("REVOKED", {"done": 2, "total": None}, [])
    assert job.app.AsyncResult(job.id).state == "REVOKED"
    job.retry()
    local.drain()
    assert (job.state, ledger.values("row")) == ("SUCCESS", [0, 1, 2, 3])


@pytest.mark.parametrize(("ttl", "rows"), [(0, [0, 0, 1]), (60, [0, 1])])
def test_with_ttl_0_a_new_call_starts_over_since_earlier_rows_may_have_changed(local, task, ttl, rows):
    def reindex(shop):
        for row in range(current_job().cursor or 0, 2):
            ledger.note("row", row)
            current_job().checkpoint(row + 1)
            if len(ledger.read("row")) == 1:
                raise ConnectionError

    reindex = task(reindex, ttl=ttl, retry=RetryPolicy(wait=10))
    for _ in range(2):
        reindex.delay(1)
        local.drain()
        local.advance(5)
    local.advance(5)
    local.drain()
    assert ledger.values("row") == rows


def test_an_attempt_that_has_lost_its_lease_saves_nothing_and_stops(local, task):
    def export():
        if ledger.note("began", current_job().cursor) == 1:
            local.advance(31)
            local.drain()
            current_job().checkpoint("late")
            ledger.note("went on")

    job = task(export).delay()
    local.drain()
    assert (job.state, job._read().saved_cursor, ledger.read("went on")) == ("SUCCESS", "", [])


def test_a_cursor_waits_out_an_outage(local, task, monkeypatch):
    def down_once(real, change):
        reply = real(change)
        if not ledger.flag("lost"):
            ledger.set_flag("lost")
            raise StoreUnavailable("The reply was lost")
        return reply

    def export():
        with intercepted(local.engine.store, "commit", down_once):
            current_job().checkpoint(7)
        return current_job().cursor, current_job().snapshot.fresh_starts

    monkeypatch.setattr(checkpoints.time, "sleep", lambda seconds: None)
    job = task(export).delay()
    assert (local.drain(), job.result) == (1, [7, 1])


@pytest.mark.stores("sqlite", "postgres")
def test_a_cursor_is_refused_where_it_could_get_ahead_of_the_work(local, site, task):
    def atomic():
        current_job().checkpoint(done=1, total=2)
        current_job().checkpoint(1)

    def in_block():
        with transaction.atomic(site.alias):
            atomic()

    def in_batch():
        with Batch() as batch:
            batch.add(echo.s(1))
            atomic()

    jobs = task(atomic, atomic=True).delay(), task(in_block).delay(), task(in_batch).delay()
    replayed = workflow(shared=False, name=f"flow-{site.name}")(atomic).delay()
    local.drain()
    for job, remedy in zip([*jobs, replayed], ["atomic=True", "after the atomic", "Batch", "its steps"], strict=True):
        with pytest.raises(IdemError, match=remedy):
            job.get()
    assert [job.progress for job in jobs] == [{"done": 1, "total": 2}] * 3


@pytest.mark.parametrize("bad", [{"done": "1"}, {"done": -1}, {"total": float("nan")}, {"cursor": object()}])
def test_a_bad_value_raises_at_the_checkpoint(task, bad):
    def export():
        current_job().checkpoint(done=Decimal("0.5"), total=2)
        with pytest.raises(BadArguments, match="export"):
            current_job().checkpoint(**bad)
        return current_job().progress

    assert task(export)() == {"done": 0.5, "total": 2}


def test_update_state_shows_in_info_while_the_job_runs(local, task):
    def export(self):
        for meta in ({"step": 1}, "x" * 3000, "y" * 3000, object()):
            self.update_state(state="PROGRESS", meta=meta)
            ledger.note("info", job.info)
        return "done"

    job = task(export, bind=True).delay()
    local.drain()
    assert (ledger.values("info"), job.info) == ([{"step": 1}, "x" * 3000, "y" * 3000, None], "done")


@pytest.mark.stores("redis")
def test_an_attempt_that_reports_from_its_hooks_is_not_watched_for_ever(site):
    class Reporting(Task):
        def before_start(self, task_id, args, kwargs):
            self.update_state(meta="starting")
            if args[0]:
                raise ValueError

        def on_success(self, *args):
            self.update_state(meta="done")

    @idempotent_task(shared=False, base=Reporting, name=f"export-{site.name}", retry=TWICE)
    def export(fails):
        pass

    assert [export.apply([fails]).state for fails in (False, True)] == ["SUCCESS", "FAILURE"]
    ledger.until(lambda: not checkpoints._reporter._attempts)
