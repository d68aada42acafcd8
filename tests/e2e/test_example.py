"""The example project: its own tests, and the demo on real workers."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import redis

from ..support import servers

EXAMPLE = Path(__file__).parents[2] / "example_project"


def environment(**more):
    """As a user's shell: without this suite's Django settings and pytest options."""
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(("DJANGO_", "PYTEST_"))},
        **more,
    }


class Demo(subprocess.Popen):
    def __init__(self, project, scratch, args):
        self.scratch = scratch
        command = [sys.executable, project / "demo.py", *args]
        env = environment(TMPDIR=str(scratch), COLUMNS="100", PYTHONUTF8="1")
        super().__init__(command, cwd=scratch, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def read_until(self, words):
        lines = []
        for line in self.stdout:
            lines.append(line)
            if words in line:
                return "".join(lines)
        pytest.fail("".join(lines))

    def finish(self):
        output = self.stdout.read()
        self.wait()
        return output


@pytest.fixture
def demo(tmp_path):
    started = []

    def start(*args, project=EXAMPLE):
        (tmp_path / "scratch").mkdir()
        started.append(Demo(project, tmp_path / "scratch", args))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()
        process.stdout.close()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_nothing_is_left(run, workers):
    assert len(workers) >= 2
    psutil.wait_procs(workers, timeout=2)
    assert not [worker for worker in workers if is_alive(worker)]
    assert not list(run.scratch.iterdir())


def ledger(output):
    """Each order's status, requests, charges and refunds."""
    rows = re.findall(r"│ \d+ +│[^│]+│ (\w+) +│ +(\d+) │ +(\d+) │ +(\d+) │", output)
    return [(status, *map(int, numbers)) for status, *numbers in rows]


def test_the_examples_own_tests_pass(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'tests'}"]
    run = subprocess.run(command, cwd=EXAMPLE, env=environment(SHOP_DATA=str(tmp_path)), capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_the_demo_charges_twice_as_one_job_and_once_as_a_flow(demo, store):
    servers.need(store)
    run = demo("--rows=300", *(["--redis", servers.URLS["redis"]] if store == "redis" else []))
    output = run.read_until("4. An import")
    workers = psutil.Process(run.pid).children(recursive=True)
    prefix = workers[0].environ()["SHOP_PREFIX"]
    output += run.finish()
    assert run.returncode == 0, output
    big_job, flow = ledger(output)[:5], ledger(output)[5:]
    assert [charges for _, _, charges, _ in big_job] == [2, 2, 1, 1, 1]
    assert [(status, charges, refunds) for status, _, charges, refunds in flow] == [
        *[("completed", 1, 0)] * 4,
        ("refunded", 1, 1),
    ]
    assert any(requests > charges + refunds for _, requests, charges, refunds in flow)
    assert "It waits for the event transfer.received" in output and "order 11 is completed" in output
    assert "Imported 298 of 300 rows.\nLine 102: price 'ask us' is not a number.\nLine 202: stock '-4'" in output
    assert_nothing_is_left(run, workers)
    if store == "redis":
        with redis.Redis.from_url(servers.URLS["redis"]) as client:
            assert not list(client.scan_iter(f"*{prefix}*", 5000))


def test_the_demo_fails_if_the_flow_charges_twice(demo, tmp_path):
    project = shutil.copytree(EXAMPLE, tmp_path / "shop", ignore=shutil.ignore_patterns(".*", "*.sqlite3*"))
    tasks = project / "shop" / "tasks.py"
    tasks.write_text(tasks.read_text().replace("current_job().idempotency_key", "None"))
    run = demo("--rows=3", project=project)
    assert "not charged exactly once" in run.finish()
    assert run.returncode == 1


def test_the_demo_leaves_nothing_behind_after_ctrl_c(demo):
    run = demo()
    run.read_until("a new worker")
    workers = psutil.Process(run.pid).children(recursive=True)
    run.send_signal(signal.SIGINT)
    assert "Traceback" not in run.finish()
    assert run.returncode == 128 + signal.SIGINT
    assert_nothing_is_left(run, workers)
