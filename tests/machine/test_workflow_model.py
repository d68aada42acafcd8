"""Generated workflows, against a model that is written from the docs: with a deploy, and a fault at every write.

Time passes in ticks. Steps take none, and every sleep or timeout ends between two ticks, so the model knows each end.
"""

import os
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cache, partial
from itertools import count
from math import inf
from random import Random
from types import SimpleNamespace

import pytest
from celery.exceptions import TimeoutError, WorkerLostError

from celery_idem import (
    PER_CALL,
    Batch,
    Cancelled,
    Event,
    RetryPolicy,
    StoreUnavailable,
    chain,
    current_job,
    idempotent_task,
    remember,
    sleep,
    workflow,
)
from celery_idem.compat import internals
from celery_idem.harness import Harness
from celery_idem.runtime import engine as engines
from celery_idem.runtime.holder import Host
from celery_idem.runtime.recovery import recover
from celery_idem.runtime.slices import claim, run_claimed
from celery_idem.runtime.sweeper import sweep

from ..support.faults import assert_consistent, intercepted

SEEDS = int(os.environ.get("IDEM_WORKFLOWS", 8))
TICK = 1000
STEPS, WAITS = ("call", "loop", "handled", "sides", "chain", "batch", "drawn"), ("sleep", "event", "event", "timeout")
arrived = Event("tests.model.arrived", key="number")
world = SimpleNamespace(program=(), effects=None)


class Killed(BaseException):
    pass


def make_task(number):
    def body(what):
        world.effects[number, what].append(current_job().idempotency_key)
        if what == "fails":
            raise LookupError
        return what

    options = [{}, {"key": PER_CALL}, {"ttl": 0}][number % 3]
    return idempotent_task(name=f"tests.model.task{number}", retry=RetryPolicy(attempts=1), **options)(body)


TASKS = [make_task(number) for number in range(16)]
LAST, HANDLER = 14, 15


def perform(kind, number, ticks):
    task, seconds = TASKS[number], (ticks - 0.5) * TICK
    if kind == "handled":
        try:
            return task("fails")
        except LookupError:
            return task("instead")
    if kind == "batch":
        with Batch(number) as batch:
            batch.add([task.si("left"), task.si("right")])
        return batch.job.get()["succeeded"]
    if kind == "timeout":
        try:
            return task.apply_async(["never"], countdown=1000 * TICK).get(timeout=seconds)
        except TimeoutError:
            return None
    return {
        "call": lambda: task("once"),
        "loop": lambda: [task(turn) for turn in range(3)],
        "sides": lambda: [job.get() for job in [task.delay("left"), task.delay("right")]],
        "chain": lambda: chain(task.si("left"), task.si("right")).delay().get(),
        "drawn": lambda: bool(task(remember(DRAWS[number]))),
        "sleep": lambda: sleep(seconds),
        "event": lambda: bool(arrived.wait(number, seconds)),
    }[kind]()


def make_draw(number):
    def draw():
        return f"drawn {os.urandom(8).hex()}"

    draw.__qualname__ = f"draw{number}"
    return draw


DRAWS = [make_draw(number) for number in range(len(TASKS))]
# What each kind returns, and the arguments that its task runs with.
EXPECTED = {
    "call": ("once", ["once"]),
    "loop": ([0, 1, 2], [0, 1, 2]),
    "handled": ("instead", ["fails", "instead"]),
    "sides": (["left", "right"], ["left", "right"]),
    "chain": ("right", ["left", "right"]),
    "batch": (2, ["left", "right"]),
    "drawn": (True, ["drawn"]),
}


@workflow
def generated():
    try:
        return [perform(*call) for call in world.program]
    except Cancelled:
        TASKS[HANDLER]("once")


def generate(seed):
    random, numbers = Random(seed), count()

    def call(kinds):
        return random.choice(kinds), next(numbers), random.randint(1, 2)

    old = [call(STEPS) for _ in range(random.randint(2, 4))] + [call(WAITS) for _ in range(random.randint(1, 3))]
    random.shuffle(old)
    # All batches are one subject, as a task's calls are, so a deploy leaves their order alone, and that of the waits.
    new = [each for each in old if each[0] in (*WAITS, "batch")]
    moved = [each for each in old if each not in new and random.random() < 0.75]
    for each in moved + [call(STEPS[:5]) for _ in range(random.randint(0, 2))]:
        new.insert(random.randint(0, len(new)), each)
    published = {n: random.sample(range(5), random.randint(0, 2)) for kind, n, _ in old if kind == "event"}
    programs = [[*program, ("call", LAST, 0)] for program in (old, new)]
    revoked = random.randint(1, 3) if random.random() < 0.3 else inf
    return SimpleNamespace(programs=programs, deployed=random.randint(1, 2), revoked=revoked, published=published)


def model(case):
    """The result, or "REVOKED", and the effects."""
    outcomes, effects, tick = {}, Counter(), 0
    while tick < case.revoked:
        program = case.programs[tick >= case.deployed]
        for kind, number, ticks in (call for call in program if call[1] not in outcomes):
            if kind in WAITS:
                first = min(case.published.get(number) or [inf])
                outcomes[number] = first < tick + ticks if kind == "event" else None
                if (end := max(tick, min(first, tick + ticks))) > tick:
                    tick = end
                    break
            else:
                outcomes[number], arguments = EXPECTED[kind]
                effects.update((number, what) for what in arguments)
        else:
            return [outcomes[number] for _, number, _ in program], effects
    return "REVOKED", effects + Counter({(HANDLER, "once"): 1})


def work(engine, tracer, follows):
    """As a worker does, with its recovery after a kill or a lost reply. Returns whether there was anything to do."""
    advanced, lanes = sweep(engine, lambda phase: True)
    run = partial(run_claimed, engine, tracer=tracer)
    for lane in sorted(lanes):
        with engine.leases.hold() as token:
            cause = None
            try:
                if job := engine.transact(partial(claim, lane=lane, token=token)).claimed:
                    run(job, host=Host(lambda step: True, run, inf) if follows else None)
            except Killed:
                cause = WorkerLostError("It was killed.")
            finally:
                recover(engine, token, cause)
    return bool(advanced or lanes)


def until_done(action):
    """As a supervisor restarts a worker, and as a client sends again until it has an answer."""
    while True:
        with suppress(Killed, StoreUnavailable):
            return action()


def play(app, tracer, case, follows, fault=None, at=-1):
    """Returns how many writes there were."""
    writes = count()

    def commit(real, change):
        struck = next(writes) == at
        reply = None if struck and fault == "killed before" else real(change)
        if struck:
            raise StoreUnavailable("The reply was lost") if fault == "reply lost" else Killed
        return reply

    world.effects, (result, effects) = defaultdict(list), model(case)
    with Harness(app) as local, intercepted(local.engine.store, "commit", commit):
        job = until_done(lambda: generated.apply_async(idempotency_key="the one"))
        for tick in range(8):
            world.program = case.programs[tick >= case.deployed]
            for number in (number for number, ticks in case.published.items() if tick in ticks):
                until_done(partial(arrived.publish, number))
            if tick == case.revoked:
                until_done(job.revoke)
            for _ in range(2):  # A pass that met an outage is put off for a second.
                while until_done(partial(work, local.engine, tracer, follows)):
                    pass
                local.advance(2)
            local.advance(TICK)
        story = f"{fault} write {at}, follows={follows}: {case}"
        assert (job.result if job.state != "REVOKED" else "REVOKED") == result, story
        assert_consistent(local.engine.store)
    assert Counter((n, "drawn" if "drawn" in str(what) else what) for n, what in world.effects) == effects, story
    assert all(len(set(keys)) == 1 for keys in world.effects.values()), story
    # Only a body whose own record was never written runs again.
    assert sum(len(keys) - 1 for keys in world.effects.values()) <= (fault == "killed before"), story
    return next(writes)


@pytest.mark.stores("memory")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_fault_or_deploy_loses_or_repeats_a_step(site, seed, monkeypatch):
    monkeypatch.setattr(engines, "time", SimpleNamespace(monotonic=engines.time.monotonic, sleep=lambda seconds: None))
    monkeypatch.setattr(engines.log, "disabled", True)
    site.configure({"lease": 100 * TICK})
    tracer = cache(lambda name: internals.new_tracer(site.app.tasks[name]))
    case, follows = generate(seed), bool(seed % 2)
    for at in range(play(site.app, tracer, case, follows)):
        for fault in ("killed before", "killed after" if (at + seed // 2) % 2 else "reply lost"):
            play(site.app, tracer, case, follows, fault, at)
