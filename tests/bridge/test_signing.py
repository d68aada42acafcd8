"""With Celery's `auth` serializer, only the jobs of a sender with a known key run."""

import subprocess

import pytest

from celery_idem import chain, find_jobs

from ..chaos.services import program
from ..support import ledger
from ..support.ledger import until
from ..support.tasks import echo

SECURE = """
app.conf.update(task_serializer="auth", accept_content=["auth"])
app.setup_security(key="{folder}/{name}.key", cert="{folder}/{name}.pem", store="{folder}/known.pem")
from celery_idem import chain, group
from tests.support.tasks import add, echo
"""


@pytest.mark.stores("redis")
def test_only_signed_calls_run(site, tmp_path):
    def secure(name, code):
        return site.python(SECURE.format(folder=tmp_path, name=name) + code)

    for name in "known", "stranger":
        request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem"
        subprocess.run([program("openssl"), *request.split()], cwd=tmp_path, check=True, capture_output=True)
    site.configure({"lease": 20})
    unsigned = [
        echo.delay("unsigned"),
        echo.delay("unsigned" * 1000),
        chain(echo.si("unsigned step"), echo.s()).delay(),
    ]
    senders = [
        secure("stranger", "echo.delay('stranger')"),
        secure("known", "chain(group(add.si(1, 2)), echo.s()).delay()\necho.apply_async(['a'], link=add.s('b'))"),
    ]
    assert [sender.wait(60) for sender in senders] == [0, 0]
    site.app.control.purge()  # The sweeper wakes the jobs with signed messages of its own.
    site.await_ready(secure("known", 'app.worker_main(["worker", "-c1", "--without-mingle", "--without-gossip"])'))
    until(lambda: find_jobs(echo, "FAILURE").count() == 4 and len(ledger.read()) >= 4)
    assert all("not signed" in str(job.get(30, propagate=False)) for job in unsigned)
    assert (sorted(map(str, ledger.values("echo"))), len(ledger.values("add"))) == (["[3]", "a"], 2)
