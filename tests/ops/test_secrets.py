"""No action uncovers a secret, and those who may only view jobs see none of their data."""

import logging
from urllib.parse import quote, quote_plus

import msgspec
import pytest

from celery_idem import Batch, chain, find_jobs, group, idempotent_task, workflow
from celery_idem.model.masking import MASK
from celery_idem.ops import details, workflows
from celery_idem.ops.causes import causes
from celery_idem.ops.masks import showing_data
from celery_idem.ops.overview import Overview
from celery_idem.ops.search import searched
from celery_idem.ops.timeline import timeline

from ..support.incident import ONCE, log_in
from ..support.orders import order
from ..support.tasks import echo

pytestmark = pytest.mark.stores("memory")
KEY = "s3/cr+t é&"


@idempotent_task(retry=ONCE, key="user")
def sign_in(user, password):
    raise PermissionError(f"{user} cannot sign in with {password}")


@idempotent_task(retry=ONCE)
def repeat(**values):
    (text,) = map(str, values.values())
    raise ValueError(f"order 41234 refused {text} at /{quote(text, safe='')}?q={quote_plus(text)} {text.encode()}")


@idempotent_task
def pass_on(password, padding=0):
    return {"user_id": 7, "then": password, "padding": "x" * padding}


@idempotent_task(retry=ONCE)
def choke(value):
    raise ValueError(f"cannot use {value}")


@idempotent_task
def issue():
    return "bare-31337"


@idempotent_task
def use(token):
    return None


@idempotent_task(retry=ONCE)
def delegate(user):
    log_in(user, "hunter" + "2")


@workflow
def onboard(user):
    log_in(user, "hunter" + "2")


def everything(local):
    """All that the dashboard and the command line could show."""
    engine, runs = local.engine, list(find_jobs().scan())
    pages = [(details.details(engine, run.id)[1], workflows.story(engine, run)) for run in runs]
    return msgspec.json.encode([pages, timeline(engine, runs), causes(Overview(engine))]).decode()


@pytest.mark.parametrize("action", ["retry", "forget"])
def test_no_action_on_a_step_uncovers_its_secret_in_a_flow_or_the_log(local, caplog, action):
    caplog.set_level(logging.INFO, "celery_idem")
    flow = chain(echo.si(1), group(log_in.si("ann", "hunter2"))).delay()
    with Batch() as batch:
        batch.add(log_in.si("eve", "hunter2"))
    local.drain()
    log_in.pause()
    assert getattr(find_jobs(log_in), action)() == 2
    assert "hunter2" not in everything(local)
    lines = [record.getMessage() for record in caplog.records if record.name == "celery_idem"]
    assert any(MASK in line for line in lines) and not any("hunter2" in line for line in lines)
    if action == "forget":
        assert f"ann cannot log in with {MASK}" in details.details(local.engine, flow.id)[1].job.error


def test_a_program_still_gets_the_error_as_it_was_raised(local):
    flow = chain(log_in.si("ann", "hunter2")).delay()
    local.drain()
    for error in (flow.result, next(flow.members()).result):
        assert (type(error), error.args) == (PermissionError, ("ann cannot log in with hunter2",))


def test_an_attempt_keeps_the_old_password_masked_after_a_resend(local):
    job = sign_in.delay("ann", "hunter2")
    local.drain()
    sign_in.delay("ann", "correct horse")
    local.drain()
    assert len(details.details(local.engine, job.id)[1].history) == 2
    assert "hunter2" not in everything(local)


@pytest.mark.parametrize(
    ("name", "value"), [("api_key", KEY), ("cvv", 123), ("creditCard", "4242 1"), ("signingkey", KEY)]
)
def test_a_secret_is_masked_in_each_spelling(local, name, value):
    job = repeat.delay(**{name: value})
    local.drain()
    found = details.details(local.engine, job.id)[1].job
    assert found.arguments == f"{name}={MASK}"
    assert found.error == f"ValueError: order 41234 refused {MASK} at /{MASK}?q={MASK} b'{MASK}'"


@pytest.mark.parametrize(("padding", "serializer"), [(0, "json"), (3000, "json"), (0, "pickle")])
def test_a_secret_stays_masked_where_a_result_hands_it_on(local, padding, serializer):
    local.configure(result_serializer=serializer, accept_content=["json", "pickle"])
    passed = chain(pass_on.si("hunter2", padding), echo.s()).delay()
    chain(group(pass_on.si("hunter2", padding), echo.si(1)), choke.s()).delay()
    chain(issue.si(), use.s()).delay()
    local.drain()
    assert passed.get()["then"] == "hunter2"
    assert "'user_id': 7" in details.details(local.engine, passed.id)[1].result
    find_jobs(pass_on).forget()
    assert [secret for secret in ("hunter2", "bare-31337") if secret in everything(local)] == []
    assert [searched(find_jobs(), text).count() for text in ("hunter2", "token=bare-31337")] == [0, 0]


def test_a_job_that_passes_on_the_error_of_another_masks_that_ones_secrets(local):
    jobs = [delegate.delay("ann"), onboard.delay("bob")]
    local.drain()
    assert [job.state for job in jobs] == ["FAILURE"] * 2
    find_jobs(log_in).forget()
    assert "hunter2" not in everything(local)


def test_without_the_second_permission_only_ids_and_error_classes_show_or_are_found(local):
    order(4711).delay(), echo.delay("private"), onboard.delay("private")
    local.drain()
    texts = ["for Ann", "nothing is left", "private", "Traceback"]
    searches = ["note='for Ann'", "Ann", "left", "value=private"]
    assert all(text in everything(local) for text in texts)
    assert all(searched(find_jobs(), text).count() for text in searches)
    with showing_data(False):
        assert [text for text in texts if text in everything(local)] == []
        assert "order_id=4711, note=(hidden)" in everything(local)
        assert [text for text in searches if searched(find_jobs(), text).count()] == []
        assert [searched(find_jobs(), text).count() for text in ("order_id=4711", "SoldOut")] == [3, 1]
