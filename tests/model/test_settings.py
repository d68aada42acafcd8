"""A wrong setting or option fails at start-up, and names itself."""

import subprocess
import sys
from datetime import timedelta

import pytest

from celery_idem import ConfigError, IdempotentTask, Limit, RetryPolicy
from celery_idem.conf import Settings


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (None, "store"),
        ("redis://", "must be a dict"),
        ({"store": "postgres://user:secret@host"}, r"'store'.*//\*\*\*@host"),
        ({"store": "django", "leese": 3}, "leese"),
        ({"store": "django", "lease": 1}, "lease"),
        ({"store": "django", "lease": "30"}, "lease"),
        ({"store": "django", "keep_failed": float("nan")}, "keep_failed"),
        ({"store": "django", "prefix": "a{b}"}, "prefix"),
        ({"store": "django", "tasks": {"a": {"key": "id"}}}, "'a'.*'key'"),
        ({"store": "django", "tasks": {"a": {"retry": 3}}}, "retry"),
        ({"store": "django", "tasks": {"a": {"limit": "5/s"}}}, "limit"),
        ({"store": "django", "tasks": {"a": {"queue": ""}}}, "queue"),
        ({"store": "django", "tasks": {"a": "low"}}, "'a'.*dict"),
    ],
)
def test_a_wrong_setting_is_named(settings, named):
    with pytest.raises(ConfigError, match=named):
        Settings.parse(settings)


def test_durations_take_seconds_or_a_timedelta():
    assert Settings.parse({"store": "django", "lease": timedelta(minutes=1)}).lease == 60


@pytest.mark.parametrize(
    "wrong",
    [
        lambda: RetryPolicy(attempts=0),
        lambda: RetryPolicy(on="ValueError"),
        lambda: RetryPolicy(wait=-1),
        lambda: Limit(rate="fast"),
        lambda: Limit(concurrency=0),
    ],
)
def test_a_wrong_policy_or_limit_is_refused_where_it_is_written(wrong):
    with pytest.raises(ConfigError):
        wrong()


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    "options", [{"key": "missing"}, {"key": 3}, {"ttl": "1d"}, {"on_crash": "ignore"}, {"retry": 3}, {"atomic": True}]
)
def test_a_wrong_option_names_its_task(local, site, options):
    def body(number):
        pass

    with pytest.raises(ConfigError, match=f"wrong: {next(iter(options))}"):
        site.app.task(body, base=IdempotentTask, name="wrong", shared=False, **options).delay(1)


@pytest.mark.stores("sqlite")
def test_a_worker_does_not_start_with_a_wrong_setting(site):
    site.configure({"leese": 3}, broker_url="memory://")
    worker = site.worker(wait=False)
    assert worker.wait(60) != 0
    assert "unknown key 'leese'" in worker.output()


def test_what_settings_py_imports_loads_neither_djangos_settings_nor_redis():
    code = "from celery_idem import Limit, RetryPolicy; import sys; print({'django.conf', 'redis'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
