"""How every program ends: all comes to rest, an operator gets everything through, and the store empties."""

import re
from contextlib import suppress

from celery_idem import DamagedRecord, JobNotFound, find_jobs, get_job

from .language import DAY, MINUTE, Action

ROUNDS = 8
ADVISES_TO_FORGET = re.compile(r"[\w.]+\[(.+?)\] (was to be undone, but its undo was forgotten|has succeeded for)")


def in_states(player, *states, task=None):
    return [job for state in states for job in player.listed(state=state, task=task)]


def failed_undos(player):
    return in_states(player, "FAILURE", "REVOKED", task="programs.refund*")


def holds_up_others(player):
    """Jobs wait for a person behind a failed job in their line, or behind a run of their key that is unknown."""
    waiting = {(job.name, job.kwargs.get("name")) for job in in_states(player, "PENDING")}
    unknown = {(job.name, job.kwargs["name"]) for job in player.listed(error="OutcomeUnknown", task="programs.*")}
    return bool(waiting & unknown or in_states(player, "FAILURE", task="programs.ordered"))


def names(jobs):
    return [f"{job.name} {job.kwargs} {job.id[:6]} is {job.state}" for job in jobs]


def settle(player):
    """Run and wait until nothing is open, or time changes nothing. Returns the jobs that are still open."""
    idle = 0
    for round in range(200):
        before = len(player.trace)
        player.play(Action("drain"))
        idle = idle + 1 if len(player.trace) == before + 1 else 0
        waiting = in_states(player, "PENDING", "STARTED", "RETRY")
        if not waiting or idle > 6:  # Each countdown in a nest of flows takes a round.
            return waiting
        # A job that calls the step directly tries again until it is undone, or until its line moves.
        if round > 6 and (failed_undos(player) or holds_up_others(player)):
            return waiting
        player.play(Action("wait", (11 * MINUTE,)))
    raise AssertionError(f"No job runs for ever: {names(waiting)}")


def come_to_rest(player):
    for task in sorted({"refund", *(work.task for work in player.works.values())}):
        player.resume(task)
    waiting = settle(player)
    player.mend("refund")
    for _ in range(ROUNDS):  # An undo that has failed is the one thing that an open job may wait for.
        if undos := failed_undos(player):
            for undo in undos:
                player.play(Action("act", ("retry", undo)))
            waiting = settle(player)
        else:
            break
    if waiting and holds_up_others(player):
        return
    assert not waiting, f"Nothing stays open unless it waits for a person: {names(waiting)}"
    for job in find_jobs():  # A large value is kept by the job that made it, and others only refer to it.
        assert job.args is not None and not isinstance(job.result, DamagedRecord)
    player.handles.check_at_rest()
    player.check()


def get_everything_through(player):
    """With the causes mended, retrying and sending again are enough."""
    player.spoiled.clear()
    shapes = list(dict.fromkeys(handle.shape for handle in player.handles.kept))
    for round in range(ROUNDS):
        for job in in_states(player, "FAILURE") if round >= ROUNDS // 4 else ():
            if step := ADVISES_TO_FORGET.match(str(job.result)):
                with suppress(JobNotFound):
                    player.play(Action("act", ("forget", get_job(step[1]))))
        forgetful = player.books.touched["forget"] or player.books.now >= DAY
        for job in in_states(player, "FAILURE", "REVOKED"):
            # A batch does not keep its members' calls, so it cannot send one that was forgotten. Nor can a job
            # that has succeeded open its forgotten batch again.
            lost = job.name in ("celery_idem.batch", "celery_idem.batch_wait") and forgetful and round >= ROUNDS // 2
            player.play(Action("act", ("resolve" if lost else "retry", job)))
        settle(player)
        jobs = {shape: player.send(shape) for shape in shapes}
        waiting = settle(player)
        shapes = [shape for shape, job in jobs.items() if job and not job.successful()]
        unknown = list(find_jobs(error="OutcomeUnknown"))
        if not (shapes or waiting or unknown):
            return
    left = [*map(str, shapes), *names(waiting + unknown)]
    raise AssertionError(f"An operator can get everything through: {left}")
