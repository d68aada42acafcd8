"""A task finds its app from any thread, and beside other apps."""

import pytest

pytestmark = pytest.mark.stores("redis")

QUICKSTART = """
import os, pickle
from concurrent.futures import ThreadPoolExecutor
from celery import Celery
from celery_idem import PER_CALL, ConfigError, get_job, idempotent_task

def configured(name):
    app = Celery(name)
    app.conf.update(pickle.load(open(os.environ["IDEM_TEST_CONF"], "rb")), imports=[])
    return app

app = configured("shop")

@idempotent_task(key=PER_CALL)
def mail(to): ...

@idempotent_task(key=PER_CALL, app=app)
def bound(to): ...

def sends(task):
    return task.delay("ann").app is app

with ThreadPoolExecutor() as pool:
    assert pool.submit(sends, mail).result()
    assert pool.submit(lambda: get_job(mail.s("bo").delay().id).args).result() == ["bo"]
    other = Celery("another service")
    assert sends(mail)
    third = configured("third")
    assert sends(bound) and pool.submit(sends, bound).result()
    error = pool.submit(sends, mail).exception()
    assert "app=" in str(error), repr(error)
"""


def test_a_request_thread_and_a_second_app_send_through_the_app_that_has_the_setting(site):
    sender = site.start("-c", QUICKSTART, env={"DJANGO_SETTINGS_MODULE": ""})  # Django would set a default app.
    assert (sender.wait(60), sender.output()) == (0, "")
