"""Builds a redis-py client from the `store` URL."""

import os
import re
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from redis import ConnectionPool, Redis, RedisCluster, Sentinel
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
_URL = "CELERY_IDEM['store']"
# The options that can be written as text, and that leave the replies as the store expects them.
_OPTIONS = {
    *("db", "username", "password", "client_name", "protocol", "health_check_interval", "max_connections"),
    *("socket_timeout", "socket_connect_timeout", "socket_read_size", "retry_on_timeout"),
}
_TCP_OPTIONS = {"socket_keepalive"}
_SENTINEL_OPTIONS = {"sentinel_username", "sentinel_password"}
_TLS_PATHS = {"ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile"}
_TLS_OPTIONS = _TLS_PATHS | {
    *("ssl_ca_data", "ssl_cert_reqs", "ssl_check_hostname", "ssl_ciphers", "ssl_min_version", "ssl_password"),
    *("ssl_include_verify_flags", "ssl_exclude_verify_flags", "ssl_validate_ocsp", "ssl_validate_ocsp_stapled"),
}
_SWITCHES = {
    "retry_on_timeout",
    "socket_keepalive",
    "ssl_check_hostname",
    "ssl_validate_ocsp",
    "ssl_validate_ocsp_stapled",
}


def connect(url: str) -> Any:
    """A client that connects on first use, except for a Cluster, which reads its layout at once."""
    topology, addresses, service, options = parse(url)
    for name in _TLS_PATHS & options.keys():
        if not os.path.exists(options[name]):
            raise ConfigError(f"{_URL} has {name}={options[name]}, which does not exist")
    if not topology:
        return Redis.from_pool(ConnectionPool(**options))
    if options.pop("connection_class", None):
        options["ssl"] = True
    if topology == "cluster":
        # Only the slot of this project's keys has to be served.
        nodes = [ClusterNode(*address) for address in addresses]  # type: ignore[no-untyped-call]
        return RedisCluster(startup_nodes=nodes, require_full_coverage=False, **options)
    login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    sentinel: Any = Sentinel
    return sentinel(addresses, sentinel_kwargs={**options, "db": 0, **login}).master_for(service, **options)


def parse(url: str) -> tuple[str, list[tuple[Any, int]], str, dict[str, Any]]:
    """The topology, its nodes, the name of a Sentinel's service, and redis-py's options. It connects to nothing."""
    try:
        return _parse(url)
    except ConfigError:
        raise
    except ValueError:
        # The cause may quote a piece of the password.
        raise ConfigError(
            f"{_URL} must look like redis://host:6379/0, unix:///path, redis+cluster://host:port,host:port"
            " or redis+sentinel://host:port,host:port/service/0, with its password percent-encoded"
        ) from None


def _parse(url: str) -> tuple[str, list[tuple[Any, int]], str, dict[str, Any]]:
    parts = urlsplit(url)
    scheme, _, topology = parts.scheme.partition("+")
    login, at, hosts = parts.netloc.rpartition("@")
    if ":" in hosts and not (at or parts.path) and "@" in parts.query + parts.fragment:
        raise ValueError  # A "?" or "#" in the password has cut the URL short, and the rest must not be quoted.
    service, path, addresses = "", parts.path, []
    if topology:
        port = 6379 if topology == "cluster" else 26379
        addresses = [(host.hostname, host.port or port) for host in (urlsplit(f"//{h}") for h in hosts.split(","))]
        service, _, db = path.strip("/").partition("/")
        hosts, path = "", f"/{db}"
        fits = service in ("", "0") if topology == "cluster" else service
        if not (fits and all(host for host, _ in addresses)):
            raise ValueError
    if scheme != "unix" and not re.fullmatch(r"/?\d*/?", path):
        raise ValueError  # redis-py would use database 0.
    options = _read(f"{scheme}://{login}{at}{hosts}{path}")
    for name, text in parse_qsl(parts.query, keep_blank_values=True):
        _check_name(name, scheme, topology)
        if text:
            options[name] = _value(name, text)
    if topology == "cluster" and options.pop("db", 0):
        raise ValueError
    return topology, addresses, service, {**_DEFAULTS, **options}


def _read(url: str) -> dict[str, Any]:
    return dict(parse_url(url))  # type: ignore[no-untyped-call]


def _check_name(name: str, scheme: str, topology: str) -> None:
    known = _OPTIONS.union(
        _TCP_OPTIONS if scheme != "unix" else (),
        _TLS_OPTIONS if scheme == "rediss" else (),
        _SENTINEL_OPTIONS if topology == "sentinel" else (),
    )
    if name in _TLS_OPTIONS - known:
        raise ConfigError(f"{_URL} has the option {name}, but would not use TLS. Start it with rediss.")
    if name not in known:
        raise ConfigError(f"{_URL} has an unknown option {name!r}; it takes {', '.join(sorted(known))}")


def _value(name: str, text: str) -> Any:
    wrong = f"{_URL} has {name}={text}, which"
    if name == "ssl_cert_reqs":
        text = text.lower().removeprefix("cert_")  # Celery spells them CERT_REQUIRED and so on.
        if text not in ("required", "optional", "none"):
            raise ConfigError(f"{wrong} must be required, optional or none")
    if name in _SWITCHES and text.lower() not in ("true", "yes", "y", "t", "1", "false", "no", "n", "f", "0"):
        raise ConfigError(f"{wrong} must be true or false")  # redis-py would take "off" for true.
    try:
        value = _read(f"redis://?{urlencode({name: text})}")[name]
    except ValueError:
        raise ConfigError(f"{wrong} redis-py cannot read") from None
    least = 0 if name in ("db", "health_check_interval") else 0.001
    if (type(value) in (int, float) and not least <= value < 2**32) or (name == "protocol" and value not in (2, 3)):
        raise ConfigError(f"{wrong} is out of range")
    return value
