"""Builds a redis-py client from the `store` URL."""

from typing import Any
from urllib.parse import urlsplit

from redis import Redis, RedisCluster, Sentinel
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from ...errors import ConfigError


def connect(url: str) -> Any:
    """A client that connects on first use, except for a Cluster, which reads its layout at once."""
    parts = urlsplit(url)
    scheme, _, topology = parts.scheme.partition("+")
    # The store resends by itself, because its caller has to learn that a reply may have been lost.
    options: dict[str, Any] = {"socket_timeout": 5, "socket_connect_timeout": 2, "retry": Retry(NoBackoff(), 0)}
    if topology != "sentinel":
        client = RedisCluster if topology else Redis
        return client.from_url(url.replace(parts.scheme, scheme, 1), **options)

    login, at, hosts = parts.netloc.rpartition("@")
    service, _, db = parts.path.strip("/").partition("/")
    if not service:
        raise ConfigError("CELERY_IDEM['store'] must look like redis+sentinel://host:port,host:port/service/0")
    options.update(parse_url(f"{scheme}://{login}{at}/{db}?{parts.query}"))  # type: ignore[no-untyped-call]
    if options.pop("connection_class", None):
        options["ssl"] = True
    sentinel_login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    addresses = [(host.hostname, host.port or 26379) for host in (urlsplit(f"//{h}") for h in hosts.split(","))]
    sentinel: Any = Sentinel
    return sentinel(addresses, sentinel_kwargs={**options, "db": 0, **sentinel_login}).master_for(service, **options)
