"""Generated programs against books that are kept from the docs.

IDEM_PROGRAMS=20000 runs that many from a random first seed, and IDEM_PROGRAMS=1@4711 only the one with that seed.
"""

import logging
import os
import random
import re
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest

from celery_idem.harness import Harness
from celery_idem.machine import chain, interests, members, steps, transaction
from celery_idem.signals import job_failed

from ..support.faults import assert_empties
from .programs.ending import come_to_rest, get_everything_through
from .programs.generator import generate
from .programs.language import LEASE
from .programs.player import Player
from .programs.tasks import players

SMALL = [
    (chain, "MOVES", 1),
    (members, "PAGE", 2),
    (interests, "PAGE", 3),
    (steps, "INLINE", 0),
    (transaction, "MOST_ROWS", 5),
]
RARE = (504745, 702288, 703769, 801251)  # Each has shown a fault.
QUICK = {"memory": (*range(100), *RARE), "redis": range(100, 108), "postgres": range(108, 112)}


def seeds(store):
    count, _, first = os.environ.get("IDEM_PROGRAMS", "").partition("@")
    start = int(first or random.SystemRandom().randrange(10**9))
    return range(start, start + int(count)) if count else QUICK[store]


def failure(program, site, local):
    """The error that the program ends in and all that happened before it, or None."""
    with ExitStack() as stack:
        if site.store == "memory":
            local = stack.enter_context(Harness(site.app))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(interests, "INLINE", program.inline or interests.INLINE)
        for limit in SMALL if program.small else ():
            patch.setattr(*limit)
        patch.setattr(time, "sleep", lambda seconds: None)  # A caller that meets a lapsed lease waits a second.
        players[:] = [player := Player(program, local, site.alias)]
        job_failed.connect(player.hear_failure)
        stack.callback(job_failed.disconnect, player.hear_failure)
        try:
            for action in program.actions:
                player.play(action)
            come_to_rest(player)
            get_everything_through(player)
            assert_empties(site, local)
        except Exception as error:
            return error, player.trace
    return None


def simpler(actions):
    """The same actions with one left out, at any depth."""
    for position in reversed(range(len(actions))):
        before, action, after = actions[:position], actions[position], actions[position + 1 :]
        yield before + after
        if action.meanwhile:
            yield (*before, replace(action, meanwhile=(), at=None), *after)
        if action.twice:
            yield (*before, replace(action, twice=False), *after)
        for rest in simpler(action.meanwhile):
            yield (*before, replace(action, meanwhile=rest), *after)


def promise(error):
    return type(error), re.sub(r"[-0-9a-f]{32,}", "", str(error)).partition(":")[0]


def shrink(program, found, site, local):
    """Only in memory, where each try can have a new store."""
    while site.store == "memory":
        for actions in simpler(program.actions):
            again = failure(smaller := replace(program, actions=actions), site, local)
            if again and promise(again[0]) == promise(found[0]):
                program, found = smaller, again
                break
        else:
            break
    return program, found


@pytest.mark.stores(*QUICK)
@pytest.mark.timeout(0 if "IDEM_PROGRAMS" in os.environ else 180)
def test_generated_programs_keep_every_promise(site, local, caplog):
    caplog.set_level(logging.CRITICAL)
    local.configure({"lease": LEASE})
    chosen = seeds(site.store)
    print(f"IDEM_PROGRAMS={len(chosen)}@{chosen[0]}")
    for seed in chosen:
        if found := failure(program := generate(seed), site, local):
            program, (error, trace) = shrink(program, found, site, local)
            lines = "\n".join(trace)
            raise AssertionError(f"IDEM_PROGRAMS=1@{seed}\n{program}\n\nWhat happened:\n{lines}\n\n{error}") from error
