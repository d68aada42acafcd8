"""The stores as they are deployed: clustered, replicated, encrypted, pooled, full, and far from the worker's clock."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from redis import RedisError

from celery_idem import Batch, ConfigError, StoreUnavailable, chain, find_jobs, group
from celery_idem.stores.redis.client import connect

from ..support import ledger
from ..support.site import ROOT
from ..support.tasks import add, blocked, callback, echo, flaky, nap
from .services import HOST, PgBouncer, Postgres, Redis, free_port, program

pytestmark = pytest.mark.stores("redis")


def do_some_of_everything(site, url):
    site.configure({"store": url, "lease": 30})
    site.worker()
    flow = chain(add.si(1, 2), group(add.s(10), add.s(20)), echo.s()).delay()
    with Batch("batch", on_success=callback.s()) as batch:
        batch.add([flaky.si("member", 1), echo.si("x" * 5000)])
    assert flow.get(30) == [13, 23]
    assert ledger.until(lambda: ledger.values("callback"))[0]["succeeded"] == 2
    assert add.delay(1, 2).duplicate
    assert find_jobs(add, "SUCCESS").count() == len(ledger.values("add")) == 3


def test_a_redis_that_may_evict_is_refused_by_workers_and_senders(own, site):
    site.configure({"store": own(Redis("maxmemory 50mb", "maxmemory-policy allkeys-lru")).url})
    worker = site.worker(wait=False)
    with pytest.raises(ConfigError, match="maxmemory-policy allkeys-lru"):
        echo.delay(1)
    assert worker.wait(60)
    assert "maxmemory-policy allkeys-lru" in worker.output()


def test_a_full_redis_refuses_sends_and_finishes_what_it_accepted(own, site):
    server = own(Redis())
    site.configure({"store": server.url, "lease": 30})
    server.client.config_set("maxmemory", server.client.info("memory")["used_memory"] + 2_000_000)
    accepted = [chain(flaky.si("first", 1), echo.si("last")).delay()]
    with pytest.raises(StoreUnavailable, match="maxmemory"):
        for number in range(1000):
            accepted.append(echo.delay(f"{number:5000}"))
    server.client.config_set("maxmemory", 1)
    site.worker()
    assert [job.get(60).strip() for job in accepted] == ["last", *map(str, range(number))]
    assert len(ledger.values("echo")) == len(accepted) > 10


def test_a_cluster_of_three_nodes_works_and_follows_a_moved_slot(own, site):
    buses = [free_port() for _ in range(3)]
    nodes = [own(Redis("cluster-enabled yes", f"cluster-port {bus}")) for bus in buses]
    for number, node in enumerate(nodes):
        node.client.execute_command("CLUSTER", "ADDSLOTS", *range(number, 16384, 3))
        node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
    for node in nodes[1:]:
        node.client.execute_command("CLUSTER", "MEET", HOST, nodes[0].port, buses[0])
    ledger.until(lambda: all(node.client.cluster("INFO")["cluster_state"] == "ok" for node in nodes))
    do_some_of_everything(site, "redis+cluster://" + ",".join(f"{HOST}:{node.port}" for node in nodes))

    source = next(node for node in nodes if node.client.dbsize())
    target = next(node for node in nodes if node is not source)
    ids = [node.client.execute_command("CLUSTER", "MYID") for node in (source, target)]
    slot = source.client.execute_command("CLUSTER", "KEYSLOT", site.name)
    target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", ids[0])
    source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", ids[1])
    with pytest.raises(StoreUnavailable):  # The target would know of no job, and take this for a new one.
        add.delay(1, 2)
    source.client.migrate(HOST, target.port, source.client.keys(), 0, 5000)
    for node in (target, source):
        node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", ids[1])
    assert add.delay(1, 2).duplicate
    assert add.delay(5, 5).get(30) == 10
    assert ledger.values("add").count([1, 2]) == 1


def test_workers_follow_a_sentinel_failover_and_repeat_nothing(own, site):
    secret = ("requirepass p@ss", "masterauth p@ss", "repl-diskless-sync-delay 0")
    old = own(Redis(*secret))
    new = own(Redis(*secret, f"replicaof {HOST} {old.port}"))
    primary, replica = (own(connect(f"redis://:p%40ss@{HOST}:{server.port}")) for server in (old, new))
    ledger.until(lambda: replica.info("replication")["master_link_status"] == "up")
    sentinel = own(Redis(f"sentinel monitor jobs {HOST} {old.port} 1", "sentinel auth-pass jobs p@ss", sentinel=True))
    site.configure({"store": f"redis+sentinel://:p%40ss@{HOST}:{sentinel.port}/jobs/0", "lease": 10})
    site.worker()
    assert echo.delay("before").get(30) == "before"
    running = blocked.delay("gate")
    ledger.until(lambda: ledger.values("blocked"))
    # A failover drops what has not been replicated, which is a stated limit and not what is tested here.
    written = primary.info("replication")["master_repl_offset"]
    ledger.until(lambda: replica.info("replication")["master_repl_offset"] >= written)

    def fail_over():
        with suppress(RedisError):  # Until the sentinel has found the replica.
            return sentinel.client.execute_command("SENTINEL", "FAILOVER", "jobs")

    ledger.until(fail_over)
    ledger.until(lambda: sentinel.client.sentinel_master("jobs")["port"] == new.port)
    primary.replicaof(HOST, new.port)  # Its clients stay connected, and find it read-only.
    ledger.set_flag("gate")
    assert echo.delay("after").get(30) == "after"
    assert running.get(30) == "gate"
    assert echo.delay("before").duplicate
    assert (ledger.values("echo"), ledger.values("blocked")) == (["before", "after"], ["gate"])


def test_a_read_only_redis_runs_nothing(own, site):
    primary, server = own(Redis()), own(Redis())
    site.configure({"store": server.url})
    server.client.replicaof(HOST, primary.port)
    for call in (echo, echo.delay):
        with pytest.raises(StoreUnavailable, match=r"read.only"):
            call(1)
    assert not ledger.read()


def test_redis_over_tls_checks_the_certificate(own, site, tmp_path):
    key, cert, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=store -addext subjectAltName=IP:{HOST}"
    subprocess.run([program("openssl"), *request.split(), "-keyout", key, "-out", cert], check=True)
    own(Redis(f"tls-port {port}", f"tls-cert-file {cert}", f"tls-key-file {key}", "tls-auth-clients no"))
    site.configure({"store": f"rediss://{HOST}:{port}/0"})
    with pytest.raises(StoreUnavailable, match="certificate"):
        echo.delay(1)
    do_some_of_everything(site, f"rediss://{HOST}:{port}/0?ssl_ca_certs={cert}")


def test_redis_on_a_unix_socket(own, site):
    server = own(Redis("unixsocket {folder}/socket"))
    do_some_of_everything(site, f"unix://{server.folder}/socket?db=3")
    assert list(server.client.info("keyspace")) == ["db3"]


def test_hundreds_of_threads_can_wait_for_redis_at_once(own):
    server = own(Redis())
    with connect(server.url) as client, ThreadPoolExecutor(150) as pool:
        waits = [pool.submit(client.blpop, "list") for _ in range(150)]
        ledger.until(lambda: server.client.info()["blocked_clients"] == 150 or any(wait.done() for wait in waits))
        server.client.rpush("list", *range(150))
    assert sorted(int(wait.result()[1]) for wait in waits) == list(range(150))


@pytest.mark.parametrize(
    "url",
    [
        f"redis://:hunter2/x@{HOST}/0",
        f"redis+sentinel://:hunter2@{HOST}:1",
        f"redis+cluster://:hunter2@{HOST}:1/3",
        "redis+cluster://:hunter2@",
    ],
)
def test_a_malformed_url_is_named_without_its_password(url):
    with pytest.raises(ConfigError, match="must look like") as caught:
        connect(url)
    assert "hunter2" not in str(caught.value)


def test_the_conformance_suite_passes_behind_pgbouncer_in_transaction_mode(own):
    bouncer = own(PgBouncer(own(Postgres())))
    tests = ["tests/stores/test_store.py", "-k", "postgres", "-p", "no:cacheprovider"]
    env = {**os.environ, "IDEM_TEST_POSTGRES": f"postgres://postgres@{HOST}:{bouncer.port}/postgres", "CI": "1"}
    run = subprocess.run([sys.executable, "-m", "pytest", *tests], cwd=ROOT, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-5000:] + run.stderr
    assert "idem_test_" in (bouncer.folder / "log").read_text()


@pytest.mark.stores("redis", "postgres")
def test_wrong_clocks_and_time_zones_move_no_countdown_and_end_no_lease(site):
    # libfaketime breaks the system call behind Python's own sleep.
    (site.folder / "sitecustomize.py").write_text(
        "import select, time\ntime.sleep = lambda s: select.select([], [], [], s)"
    )

    def off_by(offset, zone):
        env = {
            "TZ": zone,
            "PYTHONPATH": str(site.folder),
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        }
        return {"prefix": [program("faketime"), "-f", offset], "env": env}

    site.configure({"lease": 3})
    for offset in ("+120", "-120"):
        site.worker(wait=False, **off_by(offset, "America/Lima"))
    ledger.until(lambda: len(list(site.folder.glob("ready-*"))) == 2, 60)
    long = [nap.delay(number, 5) for number in range(3)]
    send = "from tests.support.tasks import echo, ledger\nledger.write('sending')\necho.apply_async([1], countdown=3)"
    assert site.python(send, **off_by("+60", "Africa/Lagos")).wait(60) == 0
    (ran,) = ledger.until(lambda: ledger.read("echo"))
    error = ran.time - time.time()
    assert 100 < abs(error) < 140
    assert (ran.time - (120 if error > 0 else -120)) - (ledger.read("sending")[0].time - 60) >= 2.95
    assert [job.get(30) for job in long] == sorted(ledger.values("nap")) == [0, 1, 2]
