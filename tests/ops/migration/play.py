"""Plays scenes side by side on one clock, and notes what they do. It runs on both releases."""

import heapq
import json
from hashlib import sha256

from celery_idem import IdemError, get_job

from . import tasks

LAST = float("inf")


class Scene:
    """`scene / name` is a label. `record.py` adds the faults that `before` may cause."""

    def __init__(self, ids):
        self.name = type(self).__name__
        self.ids, self.seen = dict(ids.get(self.name, {})), []

    def __truediv__(self, name):
        return f"{self.name}/{name}"

    def __getitem__(self, name):
        return get_job(self.ids[name])

    def keep(self, **jobs):
        """Remember jobs by the ids that the old release gave them."""
        self.ids.update({name: job.id for name, job in jobs.items()})

    def break_(self, *names):
        """Have these bodies raise. The upgrade mends them, as it does those that are slow."""
        tasks.broken.update(self / name for name in names)

    def slow_down(self, *names):
        tasks.slow.update(self / name for name in names)

    def see(self, *values):
        self.seen.append(brief(values))

    def attempt(self, call):
        try:
            call()
        except IdemError as error:
            self.see(type(error).__name__)

    def see_jobs(self):
        for name in self.ids:
            self.attempt(lambda name=name: self.see(name, self[name].state, _outcome(self[name].result)))


def _outcome(result):
    if isinstance(result, dict):  # A batch's status. Its id has another spelling in each release.
        return {name: value for name, value in result.items() if name != "id"}
    return type(result).__name__ if isinstance(result, Exception) else result


def brief(values):
    """Values as JSON would give them back, with a digest for any that is long."""
    texts = (json.dumps(value, default=repr) for value in values)
    return [json.loads(text) if len(text) < 300 else sha256(text.encode()).hexdigest() for text in texts]


def play(idem, parts, between=lambda now: None):
    """Run generators to their ends. Each goes on once its wait is over and all that is due has run."""
    waiting, now = [(0, 0, number, part) for number, part in enumerate(parts)], 0
    while waiting and (turn := waiting[0][:2])[0] != LAST:
        if turn[0] > now:
            idem.advance(turn[0] - now)
            now = turn[0]
            idem.drain()
        while waiting and waiting[0][:2] == turn:
            _, _, number, part = heapq.heappop(waiting)
            if (wait := next(part, StopIteration)) is not StopIteration:
                heapq.heappush(waiting, (now + (wait or 0), 0 if wait else turn[1] + 1, number, part))
        idem.drain()
        between(now)
    for *_, part in waiting:
        list(part)


def play_after(idem, ids, messages):
    """What each scene sees and runs after the upgrade. `messages` are the plain ones that were in the broker."""

    def part(scene):
        if scene.name != "Damaged":  # Until it is touched, the old release shows such a job in its last state.
            scene.see_jobs()
        yield from scene.after()
        scene.see_jobs()

    def note_time(now):
        timed.extend([label, now, *brief(rest)] for label, *rest in tasks.ran[len(timed) :])

    for collection in (tasks.ran, tasks.broken, tasks.slow):
        collection.clear()
    for message in messages:
        tasks.work.app.send_task(**message)
    scenes, timed = [kind(ids) for kind in Scene.__subclasses__()], []
    play(idem, map(part, scenes), note_time)
    timed.sort(key=lambda entry: entry[:3])
    return {s.name: {"seen": s.seen, "ran": [e for e in timed if e[0].startswith(s / "")]} for s in scenes}
