"""`celery -A proj idem`."""

import json
import subprocess
import sys
from uuid import UUID

import pytest
from celery import Celery

from celery_idem import Batch, chain, find_jobs, group

from ..support import incident, ledger, servers
from ..support.incident import charge, log_in, wire
from ..support.tasks import blocked, broken, echo

in_memory = pytest.mark.stores("memory")


def command(site, *args):
    process = site.start("-m", "celery", "-A", "tests.support.worker_app", "idem", *args)
    assert process.wait(150) == 0, process.output()
    return process.output()


@pytest.mark.timeout(400)
def test_the_person_on_call_finds_the_cause_pauses_and_retries_4000_jobs(site):
    incident.happen(site)
    site.worker(wait=False)
    rows = [" ".join(row.split()) for row in command(site, "status").splitlines()]
    assert f"4,000 FAILURE pay.charge GatewayDown: {incident.CAUSE}" in rows
    command(site, "pause", "pay.charge")
    assert "Retried 4,000 jobs." in command(site, "retry", "--task=pay.charge", "--error=GatewayDown", "--yes")
    incident.assert_held()
    ledger.set_flag("renewed")
    command(site, "resume", "pay.charge")
    incident.assert_mended()


@pytest.mark.stores("redis")
def test_it_works_where_django_is_not_installed(local, site, tmp_path):
    job = broken.delay("a")
    local.drain()
    (tmp_path / "django.py").write_text("raise ImportError('Django is not installed')")
    conf = {"store": servers.URLS["redis"], "prefix": site.name}
    (tmp_path / "proj.py").write_text(f"import celery\napp = celery.Celery(broker='memory://')\napp.conf.idem = {conf}")
    outputs = [
        subprocess.check_output([sys.executable, "-m", "celery", "-A", "proj", "idem", *args], cwd=tmp_path, env={})
        for args in (["status", "--json"], ["retry", job.id])
    ]
    assert json.loads(outputs[0])["causes"][0]["messages"][0]["text"] == "ValueError: a"
    assert (outputs[1], job.state) == (b"Retried 1 job.\n", "PENDING")


@in_memory
def test_a_job_is_shown_with_its_tenant(cli):
    job = echo.apply_async([1], scope="north")
    assert "Scope north" in " ".join(cli("show", job.id).split())
    assert [line["scope"] for line in cli("list", "--json")] == ["north"]


@in_memory
def test_status_is_a_health_check(local, cli, tmp_path):
    assert cli("status").endswith("No queue is stalled.\n")
    broken.delay("a")
    local.advance(20)
    cli("status", "--max-wait=1m")
    assert "has waited" in cli("status", "--max-wait=10", status=1)
    local.advance(20)
    assert cli("status", "--json", status=1)["problems"] == ["No worker is taking jobs from the queue celery."]
    local.drain()
    assert cli("status", "--json")["total"]["counts"]["FAILURE"] == {"number": 1, "more": False}
    cli("status", "--max-failed=0", status=1)
    away = Celery(set_as_current=False, fixups=[])
    away.conf.idem = {"store": f"unix://{tmp_path}/nobody.sock"}
    assert "not available" in cli("status", status=3, app=away)


@in_memory
def test_list_and_show_print_a_jobs_text_as_text(local, cli):
    name = "[bold]x[/nope] :smile: \x1b]0;title\x07 \x9b2J\r"
    job = log_in.delay(name, "hunter2")
    flow = chain(echo.si(1), group(log_in.si(name, "hunter2"), echo.si(2)), echo.si(3)).delay()
    local.drain()
    for args in (["status"], ["list"], ["show", job.id], ["show", flow.id]):
        output = cli(*args)
        assert r"[bold]x[/nope] :smile: \x1b]0;title\x07 \x9b2J\r cannot" in output
        assert output.replace("\n", "").isprintable()
        assert "hunter2" not in output + json.dumps(cli(*args, "--json"))
    assert "in log_in" in cli("show", job.id)
    assert f"{echo.name} UNSENT" in cli("show", flow.id)
    assert [row["id"] for row in cli("list", "--state=failure", "--task=pay.*", "--since=1h", "--json")] == [job.id]
    assert [row["arguments"] for row in cli("list", "--search=value=2", "--since=2001-01-01", "--json")] == ["value=2"]
    assert "There are more" in cli("list", "--limit=1")
    assert len(cli("list", "--limit=0", "--json")) == 5


@in_memory
def test_actions_take_ids_or_a_filter_and_ask_first(local, cli):
    jobs = [broken.delay(n) for n in range(4)]
    local.crash(wire)
    unknown = wire.delay(1)
    local.drain()
    assert "Forget 5 jobs?" in cli("forget", "--state=FAILURE", input="n\n", status=1)
    cli("revoke", jobs[0].id, status=1)
    assert find_jobs(state="FAILURE").count() == 5

    assert cli("revoke", jobs[0].id, "--json", input="y\n")["changed"] == 1
    assert cli("forget", jobs[1].id, "gone", "-y", "--json", status=1)["skipped"].keys() == {"gone"}
    assert "Resolved 1 job." in cli("resolve", "--search=name=2", '--result={"by": "hand"}', "-y")
    assert "Retried 1 job." in cli("retry", "--state=FAILURE", "-y")
    assert [job.state for job in (jobs[0], jobs[3], unknown)] == ["REVOKED", "PENDING", "FAILURE"]
    assert jobs[2].get() == {"by": "hand"}
    assert "nothing to retry" in cli("retry", jobs[2].id, status=1)
    assert "it may have had its effect" in cli("retry", unknown.id, input="y\n")
    assert unknown.state == "PENDING"


@in_memory
def test_resolving_by_error_lets_each_flow_go_on_from_its_step(local, cli):
    flows = [chain(group(broken.si(n)), echo.si(n)).delay() for n in range(70)]
    local.drain()
    assert cli("resolve", "--error=ValueError", "-y", "--json")["changed"] == 70
    local.drain()
    assert [flow.get() for flow in flows] == list(range(70))

    skipped = chain(broken.si("a"), echo.si("skipped")).delay()
    local.drain()
    cli("resolve", "--task=celery_idem.chain", "--state=FAILURE", "-y")
    assert (skipped.get(), local.drain()) == (None, 0)


@in_memory
@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["forget", "-y"], 2, "either ids or a filter"),
        (["forget", "-y", "--search="], 2, "cannot be empty"),
        (["forget", "-y", "some-id", "--queue=celery"], 2, "either ids or a filter"),
        (["resolve", "-y", "--task=*", "--result=done"], 1, "must be JSON"),
        (["list", "--since=yesterday"], 2, "not a duration"),
        (["pause", "charge"], 1, "No task matches 'charge'"),
        (["show", "nothing"], 1, "There is no job nothing"),
        (["watch", "nothing"], 1, "There is no job nothing"),
    ],
)
def test_bad_input_changes_nothing_and_names_the_cause(cli, args, status, message):
    job = echo.delay(1)
    assert message in cli(*args, status=status)
    assert job.state == "PENDING"


@in_memory
def test_pause_takes_a_glob_and_prune_deletes_only_what_has_expired(local, cli):
    assert cli("pause", "pay.*", "--json") == {"paused": [charge.name, log_in.name, wire.name]}
    cli("resume", log_in.name)
    assert cli("status", "--json")["paused"] == [charge.name, wire.name]
    echo.delay_many((n,) for n in range(450))
    failed = broken.delay("a")
    local.drain()
    local.advance(8 * 86400)
    assert cli("prune", "--json") == {"expired": 450}
    assert list(find_jobs()) == [failed]


@pytest.mark.stores("redis")
def test_watch_follows_a_batch_to_its_end(site):
    site.configure({"lease": 30})
    site.worker(wait=False)
    with Batch() as batch:
        batch.add([echo.si(1), echo.si(2), blocked.si("go")])
    watcher = site.start("-m", "celery", "-A", "tests.support.worker_app", "idem", "watch", batch.job.id, "--json")
    ledger.until(lambda: '"succeeded": 2' in watcher.output(), 90)
    ledger.set_flag("go")
    assert watcher.wait(60) == 0
    assert json.loads(watcher.output().splitlines()[-1]) == {"state": "SUCCESS", **batch.job.status}


@in_memory
def test_watch_draws_a_bar_and_fails_unless_the_job_succeeds(local, cli):
    flow = group(echo.si(1), broken.si("a")).delay()
    assert "0/2" in cli("watch", flow.id, "--timeout=0", status=1)
    local.drain()
    output = cli("watch", flow.id, status=1)
    assert "FAILURE, 1 failed" in output
    assert "2/2" in output


@in_memory
def test_an_id_that_was_kept_as_a_uuid_names_its_job(cli):
    job = echo.delay(1)
    dashed = str(UUID(job.id))
    assert cli("show", dashed, "--json")["job"]["id"] == job.id
    cli("resolve", dashed, "--yes")
    cli("watch", dashed)
