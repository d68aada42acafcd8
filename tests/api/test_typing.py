"""What mypy makes of a user's tasks. It holds with celery-types installed or not."""

import os
import re
import subprocess
import sys

from ..support.site import ROOT

PROJECT = """\
from typing import Any
from celery_idem import Event, Job, idempotent_task, remember, sleep, workflow

@idempotent_task
def bare(order_id: int) -> str: return ""
@idempotent_task(ttl=0, queue="critical")
def with_options(order_id: int, *, note: str = "") -> str: return ""
@idempotent_task(bind=True, ttl=0)
def bound(self: Any, order_id: int) -> str: return ""
@workflow
def flow(order_id: int) -> str:
    sleep(1.5)
    sleep("1")  # arg-type
    remember(chr, "1")  # arg-type
    Event("paid", key="id").wait(order_id, timeout=1)["cents"]  # index
    return remember(chr, order_id)
@workflow(key="order_id")
def keyed_flow(order_id: int) -> str: return remember(ord, "1")  # return-value
"""
USES = """\
job_TASK: Job[str] = TASK.delay(order_id=1)
text_TASK: str = TASK(1) + TASK.delay(1).get() + TASK.apply_async((1,), countdown=1).get()
TASK.si(1).set(queue="low")
async def sent_TASK() -> str: return await (await TASK.adelay(1)).aget()
async def wrong_TASK() -> None: await TASK.adelay("1")  # arg-type
async def awaited_TASK() -> int: return await (await TASK.adelay(1)).aget()  # return-value
TASK.delay("1")  # arg-type
TASK.delay()  # call-arg
TASK.delay_on_commit("1")  # arg-type
TASK("1")  # arg-type
called_TASK: int = TASK(1)  # assignment
waited_TASK: int = TASK.delay(1).get()  # assignment
"""


def test_arguments_and_results_keep_their_types(tmp_path):
    source = PROJECT + "".join(
        USES.replace("TASK", name) for name in ("bare", "with_options", "bound", "flow", "keyed_flow")
    )
    (tmp_path / "project.py").write_text(source)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "project.py"]
    done = subprocess.run(
        command, cwd=tmp_path, env={**os.environ, "MYPYPATH": str(ROOT)}, capture_output=True, text=True
    )
    found = re.findall(r"^project\.py:(\d+): error: .*\[([\w-]+)\]$", done.stdout, re.MULTILINE)
    lines = enumerate(source.splitlines(), 1)
    assert found == [(str(n), line.split("# ")[1]) for n, line in lines if "# " in line], done.stdout + done.stderr
