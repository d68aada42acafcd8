"""Where the tests find their servers. In CI a missing one is an error; elsewhere its tests are skipped."""

import os
import socket
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest

URLS = {
    "redis": os.environ.get("IDEM_TEST_REDIS", "redis://127.0.0.1:6379/9"),
    "postgres": os.environ.get("IDEM_TEST_POSTGRES", "postgres://127.0.0.1:5432/test"),
    "mariadb": os.environ.get("IDEM_TEST_MARIADB", "mysql://root@127.0.0.1:3306/test"),
    "rabbitmq": os.environ.get("IDEM_TEST_RABBITMQ", "amqp://guest:guest@127.0.0.1:5672//"),
}


@cache
def is_up(name):
    url = urlsplit(URLS[name])
    try:
        socket.create_connection((url.hostname, url.port), timeout=1).close()
    except OSError:
        return False
    return True


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need(name):
    if name in URLS and not is_up(name):
        missing(f"no {name} server; start one or set IDEM_TEST_{name.upper()}")


def database(name):
    """The entry of Django's DATABASES for one of the servers."""
    url = urlsplit(URLS[name])
    return {
        "ENGINE": "django.db.backends." + ("postgresql" if name == "postgres" else "mysql"),
        "NAME": url.path[1:],
        "USER": unquote(url.username or ""),
        "PASSWORD": unquote(url.password or ""),
        "HOST": url.hostname,
        "PORT": url.port,
        "OPTIONS": {} if name == "postgres" else {"ssl_disabled": True},  # PyMySQL spends 18 ms on preparing for TLS.
    }
