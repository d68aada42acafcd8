"""The defaults, settings and errors are those that the reference states."""

from datetime import timedelta

import pytest
from celery.exceptions import TimeoutError as StillWaiting

import celery_idem
from celery_idem import IdemError, Snooze, find_jobs, idempotent_task
from celery_idem.conf import Settings

from ..support import ledger
from ..support.faults import DAY
from ..support.tasks import broken, echo

in_memory = pytest.mark.stores("memory")


@idempotent_task(ttl=None)
def for_ever(name):
    ledger.note("for ever")


@idempotent_task(bind=True, time_limit=5)
def limits_of(self, name):
    return list(self.request.timelimit)


@in_memory
def test_a_failure_is_kept_for_180_days_and_a_success_without_a_ttl_for_ever(local):
    kept, failed = for_ever.delay("a"), broken.delay("a")
    for days, found in (0, {kept, failed}), (179, {kept, failed}), (2, {kept}), (10_000, {kept}):
        local.advance(days * DAY)
        local.drain()
        assert set(find_jobs()) == found
    assert for_ever.delay("a").duplicate


def test_the_defaults_are_those_of_the_reference():
    settings = Settings.parse({"store": "django"})
    assert (settings.database, settings.prefix, settings.lease, settings.tasks) == ("default", "idem", 30, {})


@pytest.mark.stores("redis")
def test_projects_with_different_prefixes_share_no_key(local, site):
    echo(1)
    local.configure({"prefix": f"{site.name}-other"})
    local.__exit__()  # The site's own store, and not the one that the fixture opened.
    assert (find_jobs().count(), echo(1), len(ledger.read("echo"))) == (0, 1, 2)


@in_memory
def test_time_limits_in_the_settings_beat_the_decorators(local):
    local.configure({"tasks": {limits_of.name: {"time_limit": timedelta(minutes=1), "soft_time_limit": 50}}})
    job = limits_of.delay("a")
    local.drain()
    assert job.get() == [60, 50]


@in_memory
def test_get_gives_up_after_its_timeout(local):
    with pytest.raises(StillWaiting, match="PENDING"):
        echo.delay(1).get(timeout=0)


def test_every_public_error_derives_from_idem_error():
    public = [getattr(celery_idem, name) for name in celery_idem.__all__]
    errors = [each for each in public if isinstance(each, type) and issubclass(each, BaseException)]
    assert Snooze in errors
    assert [error for error in errors if not issubclass(error, IdemError)] == []
