"""The Celery app of a process that a `Site` started."""

import os
import pickle
from importlib import import_module
from pathlib import Path

import django
from celery import Celery, signals

django.setup()
app = Celery("tests")
app.conf.update(pickle.loads(Path(os.environ["IDEM_TEST_CONF"]).read_bytes()))
if app.conf.broker_url.startswith("sqla"):
    import_module("kombu.transport.sqlalchemy").Transport.polling_interval = 0.05


@signals.worker_ready.connect
def say_ready(**_):
    Path(os.environ["IDEM_TEST_CONF"]).with_name(f"ready-{os.getpid()}").touch()
