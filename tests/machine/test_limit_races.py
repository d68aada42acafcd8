"""Limiters and batches while others act between any two of their requests to the store."""

import os
import random
from collections import Counter
from contextvars import Context

import pytest

from celery_idem import Batch, Limit, RetryPolicy, current_job, idempotent_task
from celery_idem.model.rows import Index, Phase
from celery_idem.runtime.sweeper import sweep

SEEDS = int(os.environ.get("IDEM_TEST_SEEDS", 25))
ONCE = RetryPolicy(attempts=1)
world = None


def body(name):
    world.inside += 1
    world.most = max(world.most, world.inside)
    world.meddle()
    world.inside -= 1
    if (batch := current_job().batch) and len(name.partition("-")[2]) < 3:
        batch.add(task.si(name + letter) for task, letter in zip(TASKS, "ab", strict=True))
    if name.endswith("b") and not world.mended:
        raise ValueError(name)
    world.ran[name] += 1


TASKS = [idempotent_task(name=f"races.{name}", retry=ONCE)(body) for name in ("one", "two")]


@idempotent_task
def heard(status, name):
    world.heard.append((name, status, world.ran.total()))


class World:
    def __init__(self, local, monkeypatch, seed):
        self.local, self.random = local, random.Random(seed)
        self.inside = self.most = self.depth = 0
        self.ran, self.heard, self.mended = Counter(), [], False
        self.acts = [self.run_one, self.run_one, lambda: sweep(local.engine, lambda phase: phase is not Phase.RUNNING)]
        store = local.engine.store
        for name in ("commit", "read", "holders", "tagged", "parts"):
            monkeypatch.setattr(store, name, self.meddled(getattr(type(store), name).__get__(store)))
        monkeypatch.setitem(globals(), "world", self)

    def meddled(self, request):
        return lambda *args: self.meddle() or request(*args)

    def meddle(self):
        self.depth += 1
        while self.acts and self.depth < 4 and self.random.random() < 0.3 / self.depth:
            Context().run(self.random.choice(self.acts))
        self.depth -= 1

    def settle(self):
        self.local.drain()
        self.acts, acts = [], self.acts  # Others may have made work after that last looked.
        self.local.drain()
        self.acts = acts

    def indexes(self, *phases):
        return [index for index in map(Index.parse, sorted(self.local.engine.store.indexes())) if index.phase in phases]

    def run_one(self):
        if ready := self.indexes(Phase.READY):
            self.local._run_next(self.random.choice(ready).lane)


@pytest.mark.stores("memory")
@pytest.mark.parametrize("tasks", [TASKS[:1], TASKS], ids=["own", "shared"])
def test_a_limiter_admits_no_more_than_its_limit_and_leaves_no_job_behind(local, monkeypatch, tasks):
    for seed in range(SEEDS):
        local.configure({"tasks": {"races.*": {"limit": Limit(concurrency=1 + seed % 2, name="gate")}}})
        play_limiter(local, World(local, monkeypatch, seed), tasks, seed)


def play_limiter(local, world, tasks, seed):
    names, jobs, revoked = iter(range(12)), {}, set()

    def send():
        if (name := next(names, None)) is not None:
            jobs[f"{seed}-{name}"] = world.random.choice(tasks).delay(f"{seed}-{name}")

    def revoke():
        if jobs and len(revoked) < 3:
            revoked.add(name := world.random.choice(list(jobs)))
            jobs[name].revoke()

    world.acts += [send, revoke]
    while len(jobs) < 12:
        send()
        local.drain()
    world.settle()
    world.acts.clear()
    assert world.most <= 1 + seed % 2, seed
    assert all(world.ran[name] == 1 or name in revoked for name in jobs), seed
    assert not world.indexes(Phase.HELD, Phase.UPKEEP, Phase.FLAG), seed


@pytest.mark.stores("memory")
def test_a_batch_calls_back_once_and_only_when_its_members_have_ended(local, monkeypatch):
    for seed in range(SEEDS):
        world = World(local, monkeypatch, seed)
        with Batch(**{name: heard.s(name) for name in ("on_failure", "on_complete", "on_success")}) as batch:
            for root in "xyz":
                batch.add(TASKS[0].si(f"{seed}-{root}"))
        world.settle()
        assert sorted(name for name, *_ in world.heard) == ["on_complete", "on_failure"], seed
        status, ran = next(rest for name, *rest in world.heard if name == "on_complete")
        assert (status["total"], status["failed"], ran) == (21, 9, 12), seed

        world.mended = True
        world.acts += [member.retry for member in batch.job.members("FAILURE")][:2]
        batch.job.retry()
        world.settle()
        assert [(name, ran) for name, _, ran in world.heard[2:]] == [("on_success", 21)], seed
        assert set(world.ran.values()) == {1}, seed
