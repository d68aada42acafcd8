"""Each tick of beat is one job: never merged with the next tick, and never doubled by a second beat."""

import time
from datetime import datetime, timedelta
from unittest.mock import Mock
from zoneinfo import ZoneInfo

import pytest
from celery import beat, signals
from celery.schedules import crontab

from celery_idem import find_jobs, idempotent_task
from celery_idem.bridge import beat as ticks

from ..support import ledger
from ..support.ledger import until
from ..support.tasks import echo

in_memory = pytest.mark.stores("memory")
BERLIN = ZoneInfo("Europe/Berlin")

DATABASE_BEAT = """
import os, pickle, django
from django.conf import settings
from django.core.management import call_command
database = {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["IDEM_TEST_FOLDER"] + "/beat.sqlite3"}
settings.configure(INSTALLED_APPS=["django_celery_beat"], DATABASES={"default": database})
django.setup()
call_command("migrate", verbosity=0)
from django_celery_beat.models import IntervalSchedule, PeriodicTask
often = IntervalSchedule.objects.create(every=200_000, period="microseconds")
PeriodicTask.objects.create(name="tick", task="tests.support.tasks.echo", args='["database"]', interval=often)
del os.environ["DJANGO_SETTINGS_MODULE"]
from celery import Celery
app = Celery()
app.conf.update(pickle.load(open(os.environ["IDEM_TEST_CONF"], "rb")), imports=[], beat_schedule={})
app.start(["beat", "--scheduler=django_celery_beat.schedulers:DatabaseScheduler"])
"""

# An app that knows nothing of the library, as in a beat that is deployed apart from the workers.
BARE_APP = """
import os, pickle
from celery import Celery
del os.environ["DJANGO_SETTINGS_MODULE"]
app = Celery()
app.conf.update(pickle.load(open(os.environ["IDEM_TEST_CONF"], "rb")), imports=[], idem=None)
"""


@idempotent_task(ttl=0)
def refresh(name):
    ledger.note("echo", name)


@idempotent_task(bind=True, ttl=0)
def poll(self, name):
    ledger.note("echo", name)
    if len(ledger.read("echo")) < 3:
        poll.apply_async([name], headers=self.request.headers)


@pytest.fixture
def fire(local, site):
    """Fires an entry at a given time, as a new beat each time."""

    def fire(schedule, when, task=echo, args=("tick",), name="entry"):
        site.app.now = lambda: when
        scheduler = beat.Scheduler(site.app, lazy=True)
        entry = scheduler.Entry(name=name, task=task.name, schedule=schedule, args=args, app=site.app)
        signals.beat_init.send(sender=Mock(scheduler=scheduler))
        scheduler.apply_async(entry)
        local.drain()
        return len(ledger.read("echo"))

    site.app.conf.timezone = "Europe/Berlin"
    yield fire
    vars(ticks._thread).clear()
    signals.before_task_publish.disconnect(ticks._on_publish)


@in_memory
@pytest.mark.parametrize("task", [echo, refresh], ids=["default", "ttl=0"])
@pytest.mark.parametrize("schedule", [lambda: crontab(minute=0), lambda: 3600], ids=["crontab", "interval"])
def test_two_beats_make_one_job_for_each_occasion_even_if_one_is_late(fire, task, schedule):
    noon = datetime(2030, 1, 1, 12, tzinfo=BERLIN)
    assert [fire(schedule(), noon + timedelta(minutes=n), task) for n in (0, 0, 59, 60, 61)] == [1, 1, 1, 2, 2]
    assert fire(schedule(), noon, task, name="another entry") == 3


@in_memory
def test_arguments_that_each_beat_computes_do_not_make_two_jobs(fire):
    noon, args = datetime(2030, 1, 1, 12, tzinfo=BERLIN), (beat.BeatLazyFunc(time.time),)
    assert [fire(60, noon, args=args), fire(60, noon, args=args)] == [1, 1]


@in_memory
def test_a_job_that_hands_its_headers_on_is_not_taken_for_a_second_beat(fire):
    assert fire(60, datetime(2030, 1, 1, tzinfo=BERLIN), poll) == 3


@in_memory
def test_no_tick_is_lost_when_the_clocks_change(fire):
    nightly = [datetime(2030, 3, 30, 2, 30, tzinfo=BERLIN), datetime(2030, 3, 31, 3, 0, tzinfo=BERLIN)]
    assert [fire(crontab(30, 2), when) for when in nightly] == [1, 2]
    repeated = [datetime(2030, 10, 27, 2, 30, tzinfo=BERLIN, fold=fold) for fold in (0, 1)]
    assert [fire(crontab(30), when) for when in repeated] == [3, 4]


@pytest.mark.stores("redis")
def test_real_beats_need_no_setting_and_two_of_them_make_one_job_for_each_interval(site, tmp_path):
    site.configure({"lease": 20}, beat_schedule={"often": {"task": echo.name, "schedule": 0.5, "args": ["often"]}})
    site.worker(wait=False)
    site.start("-c", DATABASE_BEAT)
    (tmp_path / "bare.py").write_text(BARE_APP)
    site.start("-m", "celery", "-A", "tests.support.worker_app", "beat", f"--schedule={tmp_path}/registered")
    site.start("-m", "celery", f"--workdir={tmp_path}", "-A", "bare", "beat", f"--schedule={tmp_path}/bare")

    def fired(jobs):
        return [job.snapshot for job in jobs if '"often"' in job.snapshot.headers]

    # The bare beat sends plain messages, each of which leaves a relay.
    until(lambda: len(fired(find_jobs("celery_idem.relay"))) >= 4 and ledger.values("echo").count("database") >= 3, 90)
    occasions = [site.engine.decode(run.headers)["celery_idem_tick"]["occasion"] for run in fired(find_jobs(echo))]
    assert len(set(occasions)) == len(occasions) >= 3
    assert [process.poll() for process in site.processes] == [None] * 4
    entries = ledger.read("echo")
    assert len({entry.id for entry in entries}) == len(entries)
