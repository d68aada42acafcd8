"""What a person can do to a job. Each returns whether it changed anything, and none frees a running key."""

from ..errors import Cancelled, FlowError, InProgress
from ..model.record import ENDED, Failure, Kind, Phase, Record
from . import gates, jobs, waiters
from .txn import Txn


def retry(tx: Txn, job: Record) -> bool:
    """Run a failed or cancelled job again, end a wait for a retry or a countdown, or resume a flow."""
    if job.phase in (Phase.LATER, Phase.BACKOFF):
        jobs.schedule(tx, job, tx.now)
    elif job.phase in (Phase.FAILED, Phase.CANCELLED):
        undone = _undone_above(tx, job)
        job.sent = job.sent or not job.waiters
        if undone and job.unknown:
            job.error = Failure.of(FlowError, f"{job} runs again once its chain has repeated the steps before it")
            tx.save(job)
        for record in undone or [job]:
            jobs.revive(tx, record, force=True)
    elif job.kind is not Kind.TASK and job.phase in (Phase.PARKED, Phase.RUNNING):
        jobs.resume(tx, job, force=True)
    else:
        return False
    return True


def _undone_above(tx: Txn, job: Record) -> list[Record]:
    """The outermost chains that have to repeat undone steps before this job may run again."""
    ties = [waiter for below in (job, *waiters.ancestors(tx, job, open_only=False)) for waiter in below.waiters]
    if any(waiter.position < 0 for waiter in ties):
        return []  # The job is an undo, or part of one.
    undone = {flow.id: flow for tie in ties if (flow := waiters.flow_of(tx, tie)) and waiters.went_back(flow, tie)}
    return [
        flow
        for flow in undone.values()
        if not any(above.id in undone for above in waiters.ancestors(tx, flow, open_only=False))
    ]


def revoke(tx: Txn, job: Record) -> bool:
    """Stop a job from running. A body that has begun runs to its end, and is not tried again."""
    if job.phase in (Phase.SUCCEEDED, Phase.CANCELLED):
        return False
    if job.revoked and job.phase is not Phase.FAILED:
        if job.phase is Phase.PARKED:  # A member that it had to wait for may be gone by now.
            job.revoking = -1
            jobs.park(tx, job)
        return False
    if job.kind is Kind.UNDO:  # The undo goes on. Only the run that waits for it can be revoked.
        job.revoked = job.again is not None
        tx.save(job)
        return job.revoked
    if job.kind is Kind.RELAY and job.cursor and not job.counts.open:
        return False  # Its job has ended, and the canvas has to hear how.
    job.revoked, job.again, job.sent_again = True, None, False
    tx.save(job)
    if job.phase is Phase.FAILED:
        jobs.reopen(tx, job)
    if job.kind is not Kind.TASK:
        job.resuming, job.restart = None, False
        jobs.park(tx, job)
    elif job.phase is not Phase.RUNNING:
        job.error = Failure.of(Cancelled, f"{job} was revoked")
        jobs.end(tx, job, Phase.CANCELLED)
    return True


def resolve(tx: Txn, job: Record, result: str) -> bool:
    """Declare a job done."""
    if job.phase is Phase.SUCCEEDED:
        return False
    if job.kind is Kind.UNDO:
        raise InProgress(f"{job} is being undone. Retry or resolve its undo instead.")
    _refuse_if_busy(job)
    jobs.reopen(tx, job)
    job.run = job.run or job.id
    jobs.succeed(tx, job, result)
    job.damaged = ""
    return True


def forget(tx: Txn, job: Record) -> bool:
    """Delete a job, so that its key can run again. Flows that await it see it cancelled."""
    _refuse_if_busy(job)
    if job.phase not in ENDED:
        job.again, job.error = None, Failure.of(Cancelled, f"{job} was forgotten")
        jobs.end(tx, job, Phase.CANCELLED)
    tx.delete(job.id)
    return True


def _refuse_if_busy(job: Record) -> None:
    if job.busy:
        raise InProgress(f"{job} is still running. Revoke it, and wait until it has ended.")


def set_paused(tx: Txn, task: str, paused: bool) -> None:
    id = gates.pause_id(task)
    if paused and not tx.get(id):
        tx.system(id, Kind.GATE, Phase.FLAG, task)
    elif not paused and tx.get(id):
        tx.delete(id)
