"""The workloads. Each sends jobs, waits for their effects, and checks that every job ran exactly once."""

import json
import os
import sys
from functools import partial
from statistics import median
from time import monotonic, sleep

from . import systems as s
from .systems import STEPS, SYSTEM

if SYSTEM == "idem":
    from celery_idem import Batch, chain, chord, group
else:
    from celery import chain, chord, group

used = 0


def numbers(count, step=1):
    global used
    used += count
    return range(used - count, used, step)


def last_effect(jobs):
    start, stop, progress = jobs.start, jobs.stop, monotonic()
    while (missing := s.runs.find(b"\0", start, stop)) >= 0:
        if missing > start:
            start, progress = missing, monotonic()
        assert monotonic() < progress + 90, f"job {start} never ran"
        sleep(0.002 if len(jobs) < 3 else 0.02)
    assert set(s.runs[jobs.start : stop]) == {1}, "a job ran twice"
    return max(s.times[jobs.start : stop])


def rate(count, send, step=1):
    """Jobs a second, from the first send to the last effect."""
    jobs, began = numbers(count, step), monotonic()
    for number in jobs:
        send(number)
    return count / (last_effect(jobs) - began)


def delay(*args):
    if SYSTEM == "dbos":
        return s.queue.enqueue(s.job, *args)
    return s.job.send(*args) if SYSTEM == "dramatiq" else s.job.delay(*args)


def prepare():
    if s.DATABASE and SYSTEM != "dbos":
        from django.core.management import call_command

        call_command("migrate", verbosity=0)


def single(count, seconds=0, size=0):
    extra = (seconds, "x" * size) if seconds or size else ()
    return rate(count, lambda number: delay(number, *extra))


def mixed(count):
    return rate(count, lambda number: s.mix[number % 50].delay(number))


def chains(count, make=chain):
    if SYSTEM == "dbos":
        return rate(count, partial(s.queue.enqueue, s.steps), STEPS)
    if SYSTEM == "dramatiq":
        return rate(count, pipeline, STEPS)
    return rate(count, lambda first: make(*(step.si(first + n) for n, step in enumerate(s.steps))).delay(), STEPS)


def pipeline(first):
    import dramatiq

    steps = [step.message_with_options(args=(first + n,), pipe_ignore=True) for n, step in enumerate(s.steps)]
    dramatiq.pipeline(steps).run()


def workflows(count):
    return chains(count) if SYSTEM == "dbos" else rate(count, s.row.delay, STEPS)


def long_workflow(count):
    """The seconds that one workflow takes for this many steps in a row."""
    return count / rate(count, lambda first: s.row.delay(first, count), count)


def fall_asleep(count):
    send_in_bulk(count, "sleeper")
    while waiting("sleeper"):
        sleep(0.5)


def native_chains(count):
    import celery

    return chains(count, celery.chain)


def orders(count):
    def send(first):
        charge, reserve, *rest = (step.si(first + n) for n, step in enumerate(s.order))
        chain(charge, reserve, group(rest)).delay()

    return rate(count, send, STEPS)


def in_transactions(count):
    from django.db import connection, transaction

    def send(number):
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SELECT txid_current()")  # Makes it a transaction that writes, as a view's would be.
            transaction.on_commit(partial(delay, number)) if SYSTEM != "idem" else delay(number)

    return rate(count, send)


def atomic(count):
    return rate(count, s.atomic.delay if SYSTEM == "idem" else delay)


def fan_out(count, streamed=False, seconds=0):
    def send(first):
        members, last = range(first, first + count), first + count
        extra = (seconds,) if seconds else ()
        if SYSTEM == "dramatiq":
            import dramatiq

            flow = dramatiq.group(map(s.job.message, members))
            flow.add_completion_callback(s.job.message(last))
            flow.run()
        elif streamed and SYSTEM == "idem":
            with Batch(on_success=s.other.si(last)) as batch:
                batch.add(s.job.si(number, *extra) for number in members)
        else:
            chord([s.job.si(number, *extra) for number in members], s.other.si(last)).delay()

    members_a_second = rate(count + 1, send, count + 1)
    assert s.times[used - 1] == max(s.times[used - count - 1 : used]), "the callback came early"
    return members_a_second


def send_in_bulk(count, task="job", **options):
    """Only the sending, which the caller runs with the workers stopped."""
    jobs, began, task = numbers(count), monotonic(), getattr(s, task)
    if SYSTEM == "idem":
        assert task.delay_many(((number,) for number in jobs), **options) == count
    else:
        group(task.si(number) for number in jobs).delay()
    return count / (monotonic() - began)


def schedule(count):
    return send_in_bulk(count, countdown=86400)


def fill_batch(count):
    with Batch() as batch:
        batch.add(s.job.si(number) for number in numbers(count))


def fill_finished(count):
    """Copies of a finished job's row: running a million would only take longer."""
    from uuid import uuid4

    from msgspec.structs import replace

    from celery_idem.runtime.engine import Engine
    from celery_idem.stores import Change, Write

    store, job = Engine.of(s.app).store, delay(numbers(1).start)
    job.get(10)
    row = store.read([job.id])[job.id]
    write = Write("", "", row.index, row.due, "", row.data)
    for first in range(0, count, 1000):
        copies = [replace(write, id=str(uuid4()), key=uuid4().hex, due=row.due - n) for n in range(first, first + 1000)]
        store.commit(Change("filled", copies))


def stored_bytes():
    """With indexes. On PostgreSQL it includes the room that updates have freed, which only new rows use again."""
    if not s.DATABASE:
        import redis

        return redis.Redis.from_url(s.REDIS).info("memory")["used_memory"]
    from django.db import connection

    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT pg_total_relation_size('celery_idem_jobs') + pg_total_relation_size('celery_idem_parts')"
        )
        return cursor.fetchone()[0]


def await_workers(count):
    while len(s.app.control.ping(timeout=2, limit=count)) < count:
        pass


def wait_for_last(count):
    last_effect(range(used - count, used))


def direct(count, replayed=False):
    jobs = numbers(count)
    for _ in range(1 + replayed):
        began = monotonic()
        for number in jobs:
            s.job(number)
    took = monotonic() - began
    last_effect(jobs)
    return count / took


def latencies(count, task="job", countdown=0, pause=0.05):
    """Seconds from send, or from the due time, to effect."""
    found = []
    for _ in range(count):
        sleep(pause)
        jobs, began = numbers(1), monotonic()
        getattr(s, task).apply_async([jobs.start], countdown=countdown or None)
        sleep(0.01)
        found.append(last_effect(jobs) - began - countdown)
    return found


def latency(count):
    return median(latencies(count))


def ran(count):
    """How many of the latest jobs have had their effect."""
    runs = s.runs[used - count : used]
    assert max(runs) <= 1, "a job ran twice"
    return runs.count(1)


def backlog(count, task, seconds):
    if SYSTEM == "idem" and task != "plain":
        getattr(s, task).delay_many((number, seconds) for number in numbers(count))
    else:
        for number in numbers(count):
            getattr(s, task).apply_async((number, seconds)).backend = None  # Nobody waits for the result.


def abandon(task, seconds):
    """Leave the rest of a backlog where it is, and let the workers come to rest."""
    getattr(s, task).pause()
    sleep(seconds + 0.2)
    with s.app.connection() as connection:
        while connection.default_channel.queue_declare(s.QUEUES[0]).message_count:
            sleep(0.05)


def busy_queue(slots, seconds):
    """The median waits of short jobs and of plain tasks, on a queue that plain tasks keep a second behind."""
    length, bulk, pairs, end = 0.1, [], [], monotonic() + seconds
    while monotonic() < end:
        bulk = [number for number in bulk if not s.runs[number]]
        for number in numbers(round(slots / length) - len(bulk)):
            bulk.append(number)
            s.plain.delay(number, length)
        pairs.append((monotonic(), numbers(2)))
        s.job.delay(pairs[-1][1][0], 0.01)
        s.plain.delay(pairs[-1][1][1], 0.01)
        sleep(0.02)
    last_effect(range(pairs[0][1].start, used))
    return [median(s.times[jobs[kind]] - sent for sent, jobs in pairs[len(pairs) // 2 :]) for kind in (0, 1)]


def plain_behind(count):
    """The longest that a plain task waits while a backlog of jobs is being run."""
    backlog(count, "other", 0)
    longest = max(latencies(10, "plain", pause=0.1))
    abandon("other", 0)
    return longest


def share(slots, seconds):
    """The part of the slots' time that jobs get, while both they and plain tasks have a backlog."""
    length, first = 0.05, used
    count = round(slots * (seconds + 1) / length)
    backlog(count, "job", length)
    backlog(count, "plain", length)
    began = monotonic() + 1
    sleep(seconds + 1)
    jobs, plain = (sum(at > began for at in s.times[start : start + count]) for start in (first, first + count))
    return jobs / (jobs + plain)


def waiting(task):
    from celery_idem import find_jobs

    return find_jobs(task=task, state="PENDING").count()


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    try:
        for line in sys.stdin:
            name, *args = json.loads(line)
            print(json.dumps(globals()[name](*args)), file=answers, flush=True)
        if s.SETUP["broker"] == "rabbitmq":
            with s.app.connection() as connection:
                for queue in s.QUEUES:
                    connection.default_channel.queue_delete(queue)
    except Exception:
        sys.excepthook(*sys.exc_info())
    os._exit(0)  # Some peers leave threads that never end.
