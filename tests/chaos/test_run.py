"""Short chaos runs: the promise holds, and the audit notices when it does not."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

from ..support.site import ROOT
from .audit import FAULTS
from .services import program

SMALL = "--flows=60 --faults=2 --pace=1.5 --lease=2"
BROKEN = {
    "token": (f"--sabotage=token {SMALL} --faults=1 --only freeze", "jobs with two recorded successes"),
    "renewal": (f"--sabotage=renewal {SMALL} --patience=4 --only double-messages", "repeats that no fault explains"),
    "relay": (f"--sabotage=relay {SMALL} --patience=4 --only kill-sender-at-commit", "accepted flows not finished"),
    "plain": (f"--plain {SMALL} --patience=4 --only double-messages", "jobs with two recorded successes"),
}


def start(stack, arguments, folder):
    for name in ("redis-server", "postgres"):
        program(name)
    command = [sys.executable, "-m", "tests.chaos", *arguments.split()]
    env = {**os.environ, "IDEM_CHAOS_LOGS": str(folder)}
    run = subprocess.Popen(command, cwd=ROOT, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    stack.enter_context(run)
    stack.callback(run.terminate)
    return run


def table(run):
    output = run.communicate()[0]
    print(output)
    return {name: int(count.replace(",", "")) for name, count in re.findall(r"\| (.+?) +\| +([\d,]+) \|", output)}


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("store", "broker"), [("redis", "redis"), ("postgres", "rabbitmq")])
def test_the_promise_holds_under_every_kind_of_fault(store, broker, tmp_path):
    program(f"{broker}-server")
    with ExitStack() as stack:
        run = start(stack, f"--store={store} --broker={broker} --flows=300 --faults=14 --pace=0.8", tmp_path)
        figures = table(run)
    assert {name: figures[name] for name in FAULTS} == dict.fromkeys(FAULTS, 0)
    assert (run.returncode, figures["faults"]) == (0, 14)
    assert figures["jobs"] > 2 * figures["flows"]


@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", BROKEN)
def test_the_audit_catches_a_missing_safeguard(name, tmp_path):
    arguments, finding = BROKEN[name]
    with ExitStack() as stack:
        run = start(stack, arguments, tmp_path)
        assert table(run)[finding] > 0
    assert run.returncode == (name != "plain")
