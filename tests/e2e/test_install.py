"""A new user's path: a wheel in an empty environment, and the quickstart followed to the letter."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from ..chaos.services import Redis
from ..support import servers
from ..support.site import ROOT, Process

QUICKSTART = (ROOT / "docs/quickstart.md").read_text()
FILES = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", QUICKSTART, re.DOTALL))
COMMANDS = [line for block in re.findall(r"```console\n(.*?)```", QUICKSTART, re.DOTALL) for line in block.splitlines()]


def uv(*args):
    subprocess.run([shutil.which("uv") or servers.missing("no uv"), "--quiet", *map(str, args)], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    uv("build", "--out-dir", folder, ROOT)  # By way of the source archive, so that both are known to be whole.
    return next(folder.glob("*.whl"))


def test_the_wheel_ships_every_file_of_the_package(wheel):
    files = (path for path in (ROOT / "celery_idem").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("celery_idem/")}
    assert shipped == {path.relative_to(ROOT).as_posix() for path in files}


@pytest.mark.parametrize("with_django", [True, False])
def test_the_quickstart_leads_to_a_running_order_flow(wheel, with_django, tmp_path):
    uv("venv", "--python", sys.executable, tmp_path / "env")
    uv("pip", "install", "--python", tmp_path / "env", f"{wheel}[{'django,' * with_django}redis]")
    project = tmp_path / "project"
    (project if with_django else project / "shop").mkdir(parents=True)
    env = {"PATH": f"{tmp_path}/env/bin:{os.environ['PATH']}", "C_FORCE_ROOT": "1"}
    *set_up, worker, send = COMMANDS[1:-2] if with_django else COMMANDS[-2:]

    def run(command):
        return subprocess.run(command, shell=True, cwd=project, env=env, check=True, capture_output=True, text=True)

    with Redis() as redis:
        for command in set_up[:2]:
            run(command)
        for name, code in FILES.items():
            if name.startswith("shop") or name.startswith("proj") == with_django:
                with open(project / name, "a") as file:
                    file.write(code.replace("6379", str(redis.port)))
        for command in set_up[2:]:
            run(command)
        process = Process(["sh", "-c", f"cd '{project}' && {worker}"], env, tmp_path / "log")
        try:
            assert run(send).stdout.splitlines()[-1] == "['confirmed', 'tracked']"
            assert "shop.tasks.charge" in run(f"{worker.partition(' worker')[0]} idem list --json").stdout
        finally:
            process.kill()
            print(process.output())
    assert process.output().count("charging order 42") == 1
