"""A FastAPI service with module-level clients, on a real server and real workers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from ..chaos.services import free_port
from ..support import ledger, servers
from ..support.ledger import until


@pytest.fixture
def service(site, monkeypatch):
    """Starts the server when it is called, and returns a function that posts to it."""
    servers.need("postgres")
    port = free_port()
    monkeypatch.setenv("SERVICE_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("SERVICE_DATABASE", servers.URLS["postgres"])
    site.configure({"lease": 30}, imports=["tests.support.service"])

    def is_up():
        with suppress(httpx.TransportError):
            return client.get("/echo/1").json()

    def start():
        site.start("-m", "uvicorn", "tests.support.service:api", "--host=127.0.0.1", f"--port={port}")
        until(is_up, 60)
        return lambda path: client.post(path).raise_for_status().json()

    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=90) as client:
        yield start


def each_runs_once(post, handlers, first=0):
    paths = {number: f"/{handler}/{number}" for number, handler in enumerate(handlers * 6, first)}
    with ThreadPoolExecutor(12) as clients:
        assert list(clients.map(post, paths.values())) == [[2 * number, number, number] for number in paths]
    assert sorted(number for number in ledger.values("count") if number >= first) == list(paths)


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_jobs_share_module_level_clients(site, service, pool):
    site.worker(pool=pool, concurrency=4 if pool == "threads" else 1, wait=False)
    post = service()
    each_runs_once(post, ["def", "async", "def-direct", "async-direct"])
    if pool == "prefork":  # The only one of these that has time limits.
        assert (post("/stuck"), ledger.values("cleaned up")) == ("SoftTimeLimitExceeded", [1])
        each_runs_once(post, ["async"], first=100)


@pytest.mark.stores("redis")
def test_eager_jobs_use_the_servers_own_clients(site, service):
    site.configure(task_always_eager=True)
    each_runs_once(service(), ["def", "async"])
