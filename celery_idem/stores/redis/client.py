"""Builds a redis-py client from the `store` URL."""

from typing import Any
from urllib.parse import urlsplit

from redis import Redis, RedisCluster, Sentinel
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.connection import parse_url
from redis.retry import Retry

from ...errors import ConfigError

_DEFAULTS = {
    "socket_timeout": 5,
    "socket_connect_timeout": 2,
    "max_connections": 2**31,  # One for each thread or greenlet. A full pool raises, and would look like an outage.
    # The store resends by itself, because its caller has to learn that a reply may have been lost.
    "retry": Retry(NoBackoff(), 0),
}


def connect(url: str) -> Any:
    """A client that connects on first use, except for a Cluster, which reads its layout at once."""
    try:
        return _connect(url)
    except ValueError:
        # The cause may quote a piece of the password.
        raise ConfigError(
            "CELERY_IDEM['store'] must look like redis://host:6379/0, unix:///path, redis+cluster://host:port,host:port"
            " or redis+sentinel://host:port,host:port/service/0, with its password percent-encoded"
        ) from None


def _connect(url: str) -> Any:
    parts = urlsplit(url)
    scheme, _, topology = parts.scheme.partition("+")
    if not topology:
        return Redis.from_url(url, **_DEFAULTS)

    login, at, hosts = parts.netloc.rpartition("@")
    service, _, db = parts.path.strip("/").partition("/")
    options = {**_DEFAULTS, **parse_url(f"{scheme}://{login}{at}/{db}?{parts.query}")}  # type: ignore[no-untyped-call]
    if options.pop("connection_class", None):
        options["ssl"] = True
    port = 6379 if topology == "cluster" else 26379
    addresses = [(host.hostname, host.port or port) for host in (urlsplit(f"//{h}") for h in hosts.split(","))]
    client: Any = RedisCluster if topology == "cluster" else Sentinel
    if not all(host for host, _ in addresses) or (service not in ("", "0") if client is RedisCluster else not service):
        raise ValueError
    if client is RedisCluster:
        # Only the slot of this project's keys has to be served.
        nodes = [ClusterNode(*address) for address in addresses]  # type: ignore[no-untyped-call]
        return client(startup_nodes=nodes, require_full_coverage=False, **options)
    sentinel_login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    return client(addresses, sentinel_kwargs={**options, "db": 0, **sentinel_login}).master_for(service, **options)
