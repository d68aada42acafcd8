"""Jobs and flows in every state. `before` runs on the old release, and `after` on both, which have to agree.

All scenes share one store. A scene yields the seconds to wait, and all that is due runs meanwhile. What it does after
`yield LAST` stays as it is until the upgrade. `play.py` has the rest of what a scene can do.
"""

from datetime import date

import celery
from django.db import transaction

from celery_idem import Batch, chain, chord, find_jobs, group, step

from . import tasks
from .play import LAST, Scene
from .tasks import HOUR, brief, each_call, echo, flaky, follow, fragile, plain, refresh, report, work

LATER = 2 * HOUR


class Waiting(Scene):
    def before(self):
        self.keep(countdown=work.apply_async([self / "countdown"], countdown=HOUR))
        self.keep(expiring=work.apply_async([self / "expiring"], countdown=HOUR, expires=HOUR + 60))
        yield LAST
        self.keep(ready=work.apply_async([self / "ready"], queue="low", priority=3, headers={"traceparent": "00"}))

    def after(self):
        self.see(work.delay(self / "ready").duplicate, self["ready"].args, self["ready"].name)
        yield LATER


class Succeeded(Scene):
    def before(self):
        self.keep(week=work.delay(self / "week"), for_ever=tasks.for_ever.delay(self / "for ever"))
        self.keep(named=work.apply_async([self / "named"], idempotency_key="order 1"))
        yield
        work(self / "direct")
        self.keep(brief=brief.delay(self / "brief"))

    def after(self):
        self.see(work.delay(self / "week").duplicate, work(self / "direct"))
        self.see(work.apply_async([self / "named"], idempotency_key="order 1").duplicate)
        self.attempt(lambda: work.apply_async([self / "other"], idempotency_key="order 1"))
        brief.delay(self / "brief")
        yield 8 * 24 * HOUR
        del self.ids["week"]
        self.see(work(self / "week"), tasks.for_ever(self / "for ever"))


class Failed(Scene):
    def before(self):
        self.break_("backoff", "retried", "sent again", "declined", "resolved")
        self.keep(backoff=flaky.delay(self / "backoff"), declined=tasks.declined.delay(self / "declined"))
        self.keep(**{name: work.delay(self / name) for name in ("retried", "sent again", "resolved")})
        yield

    def after(self):
        self["retried"].retry()
        self["resolved"].resolve("by hand")
        work.delay(self / "sent again")
        yield LATER


class Interrupted(Scene):
    def before(self):
        self.keep(unknown=fragile.apply_async([self / "unknown"], queue="unknown"))
        self.die_in("unknown")
        yield LAST
        self.keep(running=work.apply_async([self / "running"], queue="running"))
        self.keep(fragile=fragile.apply_async([self / "fragile"], queue="fragile"))
        self.keep(revoked=work.apply_async([self / "revoked"], queue="revoked"))
        self.keep(chain=chain(work.si(self / "step").set(queue="step"), follow.s(self / "next")).delay())
        for queue in ("running", "fragile", "revoked", "step"):
            self.die_in(queue)
        self["revoked"].revoke()

    def after(self):
        fragile.delay(self / "unknown")
        yield LATER
        self["unknown"].retry()
        yield


class Revoked(Scene):
    def before(self):
        self.keep(**{name: work.delay(self / name) for name in ("stays", "retried")})
        self["stays"].revoke()
        self["retried"].revoke()
        self.keep(expired=work.apply_async([self / "expired"], countdown=60, expires=30))
        yield 120

    def after(self):
        self.attempt(lambda: work(self / "stays"))
        self["retried"].retry()
        del self.ids["expired"]  # Its key is free for a new run.
        work.delay(self / "expired")
        yield


class NextRun(Scene):
    def before(self):
        yield LAST
        for name in ("sent", "awaited"):
            refresh.apply_async([self / name], queue=name)
            self.die_in(name)
        refresh.delay(self / "sent")
        self.keep(chain=chain(refresh.si(self / "awaited"), follow.s(self / "next")).delay())

    def after(self):
        yield


class PerCall(Scene):
    def before(self):
        self.break_("parent")
        self.keep(parent=tasks.parent.delay(self / "parent"))
        yield

    def after(self):
        yield LATER


class Values(Scene):
    def before(self):
        self.keep(large=echo.delay(self / "large", "é" * 3000), huge=echo.delay(self / "huge", "ab" * 2**20))
        self.keep(chain=chain(echo.si(self / "1", "x" * 3000), follow.s(self / "2").set(countdown=HOUR)).delay())
        yield LAST
        self.keep(waiting=echo.delay(self / "waiting", ["\N{GRINNING FACE}\n"] * 500))
        self.keep(pickled=tasks.by_label.delay(self / "pickled", {date(2020, 1, 2)}))

    def after(self):
        self.see(self["large"].args, self["huge"].args)
        yield LATER


class Paused(Scene):
    def before(self):
        tasks.paused.pause()
        self.keep(job=tasks.paused.delay(self / "job"))
        yield

    def after(self):
        yield LATER
        tasks.paused.resume()
        yield


class Limited(Scene):
    def before(self):
        self.keep(**{name: tasks.hourly.delay(self / name) for name in ("first", "second", "third")})
        yield LAST
        self.keep(**{name: tasks.one_at_a_time.apply_async([self / name], queue="one") for name in "abcd"})
        self.die_in("one")

    def after(self):
        yield
        self.see([label for label, *_ in tasks.ran if label in [self / name for name in "bcd"]])
        yield LATER


class Chains(Scene):
    def flow(self, name, length=3):
        later = (follow.s(self / f"{name} {number}") for number in range(1, length))
        return chain(work.si(self / f"{name} 0"), *later, on_failure=report.s(self / f"{name} failure"))

    def before(self):
        self.slow_down("flying 1", "revoked 1", "long 45")
        self.break_("failed 1", "sent again 1", "resumed 1", "by its step 1")
        for name in ("done", "flying", "failed", "sent again", "revoked", "resumed", "by its step"):
            self.keep(**{name: self.flow(name).delay()})
        self.keep(long=self.flow("long", 52).delay(), countdown=self.flow("countdown").apply_async(countdown=HOUR))
        yield
        self.keep(step=next(self["by its step"].members("FAILURE")))
        self["revoked"].revoke()
        yield LAST
        self["resumed"].retry()

    def after(self):
        self.see(self.flow("done").delay().duplicate, self.flow("flying").delay().duplicate)
        self.see([[job.state, job.result] for job in self["done"].members()])
        self.flow("sent again").delay()
        self["step"].retry()
        yield LATER
        self["failed"].retry()
        self["revoked"].retry()
        yield


class Undo(Scene):
    def flow(self, name):
        steps = (step(work.si(self / f"{name} {n}"), undo=follow.s(self / f"{name} undo {n}")) for n in range(2))
        return chain(*steps, work.si(self / f"{name} last"))

    def before(self):
        failing = ("undoing", "undo failed", "undone", "awaited", "restarted")
        self.break_(*(f"{name} last" for name in failing), "undo failed undo 1")
        self.slow_down("undoing undo 1", "awaited undo 1", "restarted undo 0", "revoked undo 1")
        self.slow_down("will fail last", "relied on last", "relied on later last", "revoked last")
        for name in (*failing, "will fail", "relied on", "relied on later", "revoked"):
            self.keep(**{name: self.flow(name).delay()})
        yield
        work.delay(self / "relied on 0")
        self.keep(second=chain(work.si(self / "awaited 1"), follow.s(self / "awaited next")).delay())
        self["restarted"].retry()
        self["revoked"].revoke()
        yield

    def after(self):
        self.break_("will fail last", "relied on last", "relied on later last")
        work.delay(self / "relied on later 1")
        work.delay(self / "undoing 1")  # It has to wait for the undo.
        yield LATER
        self["undo failed"].retry()
        self["undone"].retry()
        yield


class BehindUndo(Scene):
    """A call is revoked while it waits for its key's undo."""

    def before(self):
        self.break_("last")
        self.slow_down("undo")
        undo = follow.s(self / "undo")
        self.keep(chain=chain(step(work.si(self / "revoked"), undo=undo), work.si(self / "last")).delay())
        yield
        self.keep(waiting=chain(work.si(self / "revoked"), follow.s(self / "never")).delay())
        work.delay(self / "revoked").revoke()

    def after(self):
        yield LATER


class Polling(Scene):
    def before(self):
        self.break_("job")
        yield LAST
        tasks.poll.apply_async([self / "job"], queue="poll")
        self.die_in("poll")

    def after(self):
        yield LATER


class Shared(Scene):
    def before(self):
        self.slow_down("step")
        self.break_("failed")
        for number in range(20):
            self.keep(**{f"chain {number}": chain(work.si(self / "step"), follow.s(self / number)).delay()})
        for name in "ab":
            self.keep(**{name: chain(work.si(self / "failed"), follow.s(self / name)).delay()})
        yield

    def after(self):
        self["chain 0"].revoke()
        work.delay(self / "failed")
        yield LATER


class Outlived(Scene):
    """Flows whose members were pruned, or ran again."""

    def before(self):
        self.slow_down("slow", "last")
        self.keep(group=group(brief.si(self / "pruned"), refresh.si(self / "again"), work.si(self / "slow")).delay())
        undone = step(brief.si(self / "step"), undo=follow.s(self / "undo"))
        kept = step(brief.si(self / "relied on"), undo=follow.s(self / "never"))
        self.keep(chain=chain(undone, kept, work.si(self / "last")).delay())
        yield
        brief.delay(self / "relied on")
        yield 700
        refresh.delay(self / "again")
        yield

    def after(self):
        self.see([[job.state, job.result] for job in self["group"].members("SUCCESS")])
        self.break_("last")
        yield LATER


class Groups(Scene):
    def before(self):
        self.slow_down("big 3", "big 251", "chord 1", "nested 1", "revoked 1")
        self.break_("big 252", "failed 1")
        self.keep(big=group(work.si(self / f"big {number}") for number in range(253)).delay())
        for name in ("done", "failed", "revoked"):
            self.keep(**{name: group(work.si(self / f"{name} {number}") for number in range(2)).delay()})
        self.keep(chord=chord([work.si(self / f"chord {n}") for n in range(2)], follow.s(self / "callback")).delay())
        inner = chain(follow.s(self / "nested 1"), follow.s(self / "nested 2"))
        self.keep(nested=chain(work.si(self / "nested 0"), group(inner, follow.s(self / "beside"))).delay())
        yield
        self["revoked"].revoke()

    def after(self):
        self.see(self["big"].status["succeeded"], self["big"].status["failed"])
        yield LATER
        for name in ("big", "failed", "revoked"):
            self[name].retry()
        yield


class Batches(Scene):
    def batch(self, name):
        hooks = {hook: report.s(self / f"{name} {hook}") for hook in ("on_success", "on_complete", "on_failure")}
        return Batch(self / name, **hooks)

    def fill(self, name, size=2):
        with self.batch(name) as batch:
            batch.add(each_call.si(self / f"{name} {number}") for number in range(size))
        return batch.job

    def leave_open(self, name):
        batch = self.batch(name).__enter__()
        batch.add(each_call.si(self / f"{name} 0"))
        self.keep(**{name: batch.job})

    def before(self):
        self.slow_down("flying 1")
        self.break_("failed 1")
        self.keep(**{name: self.fill(name) for name in ("done", "flying", "failed")})
        self.leave_open("abandoned")
        yield 60
        yield LAST
        self.leave_open("open")

    def after(self):
        self.fill("done")
        yield LATER
        self["failed"].retry()
        self.fill("abandoned")
        self.fill("open")
        yield


class Refused(Scene):
    """Members whose key belongs to other work, and a failed step whose chain is gone."""

    def before(self):
        self.break_("orphan")
        work.apply_async([self / "first"], idempotency_key="taken")
        with Batch(self / "batch") as batch:
            batch.add(work.si(self / "second").set(idempotency_key="taken"))
        self.keep(batch=batch.job, chain=chain(work.si(self / "orphan").set(queue="orphan")).delay())
        yield
        self["chain"].forget()

    def after(self):
        self["batch"].retry()
        self.see(find_jobs(queue="orphan", state="FAILURE").retry())
        yield


class Tails(Scene):
    """Jobs that open batches, which the chains round them wait for."""

    def before(self):
        self.slow_down("flying/1")
        self.break_("failed/1", "retried")
        for name in ("flying", "failed", "retried"):
            self.keep(**{name: chain(tasks.producer.si(self / name), follow.s(self / f"after {name}")).delay()})
        yield

    def after(self):
        yield LATER
        self["failed"].retry()
        yield


class Replaced(Scene):
    def before(self):
        self.slow_down("flying/2")
        self.break_("failed/2")
        self.keep(**{name: tasks.replaced.delay(self / name) for name in ("done", "flying", "failed")})
        self.keep(plain=chain(tasks.replaced.si(self / "away", True), follow.s(self / "back")).delay())
        yield

    def after(self):
        self.see(self["flying"].args, tasks.replaced.delay(self / "done").duplicate)
        yield LATER
        self["failed"].retry()
        yield


class Canvases(Scene):
    def before(self):
        self.slow_down("flying")
        celery.chain(work.si(self / "flying"), plain.s(self / "plain"), follow.s(self / "last")).delay()
        self.keep(named=work.apply_async([self / "named"], task_id="an id of the sender's", countdown=HOUR))
        self.keep(done=work.apply_async([self / "done"], task_id="6f1c1d0e-52c8-4a0e-8d53-0f2b7d0c9a11"))
        doomed = follow.s(self / "revoked").set(task_id="revoked ahead")
        celery.chain(plain.si(None, self / "before revoked").set(countdown=HOUR), doomed).delay()
        self.revoke_message("revoked ahead")
        yield LAST
        work.apply_async([self / "linked"], link=plain.s(self / "link"), queue="linked")
        self.run_one("linked")

    def after(self):
        yield LATER


class Damaged(Scene):
    def before(self):
        self.keep(done=work.delay(self / "done"))
        yield LAST
        self.keep(waiting=work.delay(self / "waiting"))
        self.keep(flow=chain(work.si(self / "step"), follow.s(self / "never")).delay())
        self.damage("flow")
        self.damage("done")
        self.damage("waiting")

    def after(self):
        yield
        self.attempt(lambda: work.delay(self / "done"))
        self.attempt(lambda: work.delay(self / "waiting"))
        self["waiting"].forget()
        self.ids.clear()
        work.delay(self / "waiting")
        yield


class Outbox(Scene):
    def before(self):
        self.break_("delivered and failed")
        yield 800  # Until the others have moved the clock, or these jobs would be pruned.
        with self.keeping_entries(), transaction.atomic():
            refresh.delay(self / "delivered")
            chain(refresh.si(self / "delivered 1"), follow.s(self / "delivered 2")).delay()
            self.keep(failed=work.delay(self / "delivered and failed"))
        yield LAST
        with self.dying_at_commit(), transaction.atomic():
            self.keep(job=work.delay(self / "job"), countdown=work.apply_async([self / "countdown"], countdown=HOUR))
            self.keep(
                chain=chain(step(work.si(self / "1"), undo=follow.s(self / "undo")), follow.s(self / "2")).delay()
            )
            with Batch(self / "batch", on_success=report.s(self / "success")) as batch:
                batch.add(each_call.si(self / f"member {number}") for number in range(2))
            self.keep(batch=batch.job)
            self.defer_garbage()

    def after(self):
        self.break_("2")
        yield LATER
        self.see(find_jobs(task="celery_idem.group", error="DamagedRecord").count())
