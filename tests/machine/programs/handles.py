"""The `Job`s that senders were given, and what each may show from one look to the next."""

from contextlib import suppress
from dataclasses import dataclass

from celery_idem import Job, JobNotFound, get_job

from .books import BY_HAND, short
from .language import DAY, Call, calls_in


@dataclass
class Handle:
    shape: object
    job: Job
    tick: int
    sent: float
    result: list | None = None  # In a list, once it has succeeded.


def walk(shape, job):
    """Each shape that has been sent, with its job. A group lists a repeated member once or twice, so it is skipped."""
    yield shape, job
    if not isinstance(shape, Call):
        with suppress(JobNotFound):
            members = list(job.members())
            if shape.in_order or (shape.kind == "group" and len(members) == len(shape.members)):
                for member, found in zip(shape.members, members, strict=False):
                    yield from walk(member, found)


class Handles:
    def __init__(self, books):
        self.books, self.kept = books, []
        self.untraceable = set()  # The steps of flows that are gone, and may have succeeded.

    @property
    def has_canvases(self):
        return any(getattr(shape, "native", False) for _, shape in self.books.senders)

    def keep(self, shape, job, tick):
        if isinstance(job, Job):  # Celery's own canvas returns an AsyncResult.
            self.kept.append(Handle(shape, job, tick, self.books.now))
            return job
        return None

    def jobs(self, members):
        if not members:
            return [handle.job for handle in self.kept]
        return [job for handle in self.kept for _, job in list(walk(handle.shape, handle.job))[1:]]

    def look(self):
        books = self.books
        for handle in list(self.kept):
            try:
                result = [short(handle.job.result)] if handle.job.state == "SUCCESS" else None
            except JobNotFound:
                books.expect(books.touched["forget"] or books.now >= DAY, "A run stays readable", handle.shape)
                self.kept.remove(handle)
                self.untraceable.update(call.work for call in calls_in(handle.shape))
                continue
            if handle.result:
                books.expect(result == handle.result, "A handle keeps its result", f"{handle.result}, then {result}")
            elif result:
                handle.result = result
                self.succeeded(handle, result[0])

    def succeeded(self, handle, result):
        books, shape = self.books, handle.shape
        books.expect(books.is_result_of(shape, result), "A job has the result of its work", f"{shape}: {result}")
        opener = isinstance(shape, Call) and shape.work.does == "open"  # Only a flow waits for a job's batches.
        books.expect(opener or books.is_done(shape, False), "A flow succeeds only after its members", shape)
        if isinstance(shape, Call) and shape.work.task in ("sync", "each") and shape.work.does != "replace":
            effect = books.receipts.get(result)
            fresh = result == BY_HAND or effect.began > handle.tick or shape.work in books.touched["resolve"]
            books.expect(fresh, "A ttl=0 or PER_CALL call is followed by a run", shape)
        # A call that a revoked key has swallowed was refused, so it relies on nothing.
        refused = isinstance(shape, Call) and handle.job.duplicate and books.touched["revoke"] | books.touched["forget"]
        if "flow" not in books.touched["resolve"] and not refused:
            for part, job in walk(shape, handle.job):
                if isinstance(part, Call) and part.work.does != "replace":
                    with suppress(JobNotFound):
                        books.rely(short(job.result), str(shape))

    def check_at_rest(self):
        """Nothing moves any more, and no undo waits for a person."""
        books, abandoned, kept = self.books, set(), set(self.untraceable)
        for handle in self.kept:
            for shape, job in walk(handle.shape, handle.job):
                with suppress(JobNotFound):
                    books.expect(job.ready(), "No handle stays open", f"{shape} is {job.state}")
                    if not isinstance(shape, Call):
                        steps = {member.work for member in shape.members if isinstance(member, Call)}
                        (kept if job.successful() else abandoned).update(steps)
                        self.check_callbacks(shape, job)
        self.check_undos_are_on_record()
        if all(getattr(shape, "kind", "") != "batch" for _, shape in books.senders):
            books.check_undone(abandoned, kept)

    def check_undos_are_on_record(self):
        books = self.books
        if books.touched["forget"] or books.now >= DAY:
            return
        for effect in books.receipts.values():
            if effect.refunds and effect.recorded and effect.job:
                job = get_job(effect.job)
                kept = short(job.result) == effect.receipt and job.undo and job.undo.successful()
                books.expect(kept, "A charge and its refund are both on record", effect.receipt)

    def check_callbacks(self, shape, job):
        books = self.books
        alike = {each.hook for _, sent in books.senders for each in flows_in(sent)}
        if "" in alike or any(books.touched[verb] & {"hook", "flow"} for verb in ("revoke", "resolve", "forget")):
            return  # The first send of a flow decides on its callbacks.
        events = ["on_failure"] * job.failed() + ["on_complete", "on_success"] * (
            shape.kind == "batch" and job.successful()
        )
        for event in events:
            books.expect(books.callbacks[job.status["id"], event], "A callback is sent", f"{event} of {shape}")


def flows_in(shape):
    return [] if isinstance(shape, Call) else [shape, *(flow for member in shape.members for flow in flows_in(member))]
