"""A wrong option in the store's URL is named, before anything connects."""

import ssl

import pytest

from celery_idem import ConfigError
from celery_idem.stores.redis.client import connect

from ..testing.test_users_tests import run

HOST = ":hunter2@127.0.0.1:1"


@pytest.mark.parametrize(
    ("url", "says"),
    [
        (f"redis://{HOST}/0?socket_timout=3", "unknown option 'socket_timout'; it takes .*socket_timeout"),
        (f"redis+cluster://{HOST}?socket_timout=3", "unknown option 'socket_timout'"),
        (f"redis+sentinel://{HOST}/jobs?master_name=jobs", "unknown option 'master_name'"),
        (f"redis://{HOST}?sentinel_password=hunter2", "unknown option 'sentinel_password'"),
        (f"redis://{HOST}?decode_responses=true", "unknown option 'decode_responses'"),
        ("unix:///absent?socket_keepalive=true", "unknown option 'socket_keepalive'"),
        (f"redis://{HOST}?socket_timeout=soon", "socket_timeout=soon"),
        (f"redis://{HOST}?socket_timeout=0", "socket_timeout=0, which is out of range"),
        (f"redis://{HOST}?protocol=4", "protocol=4"),
        (f"redis://{HOST}?ssl_cert_reqs=CERT_REQUIRED", "would not use TLS"),
        (f"rediss://{HOST}?ssl_cert_reqs=always", "required, optional or none"),
        (f"rediss://{HOST}?ssl_check_hostname=off", "true or false"),
        (f"rediss://{HOST}?ssl_ca_certs=/absent.pem", "/absent.pem, which does not exist"),
        (f"redis://{HOST}/jobs", "must look like"),
        ("redis://:1?hunter2@127.0.0.1:1/0", "must look like"),
        ("redis://:1#hunter2@127.0.0.1:1/0", "must look like"),
    ],
)
def test_a_wrong_option_is_named_without_the_password(url, says):
    with pytest.raises(ConfigError, match=says) as caught:
        connect(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("name", ["CERT_REQUIRED", "CERT_OPTIONAL", "CERT_NONE", "required", "none"])
def test_celerys_spelling_of_the_tls_options_works(name, tmp_path):
    (ca := tmp_path / "ca.pem").touch()
    url = f"rediss://{HOST}/2?ssl_cert_reqs={name}&ssl_ca_certs={str(ca).replace('/', '%2F')}"
    connection = connect(url).connection_pool.make_connection()
    assert connection.cert_reqs == getattr(ssl, "CERT_" + name.upper().removeprefix("CERT_"))
    assert (connection.ca_certs, connection.db, connection.password) == (str(ca), 2, "hunter2")


def test_the_system_check_names_a_wrong_option(tmp_path):
    code, output = run(tmp_path, "django", "check", settings='CELERY_IDEM = {"store": "unix:///absent?tiemout=1"}')
    assert code and "celery_idem.E002" in output and "tiemout" in output, output
