"""Which calls are the same job."""

import enum
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from functools import wraps
from typing import Annotated, Optional
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_idem import (
    PER_CALL,
    BadArguments,
    IdempotentTask,
    KeyConflict,
    RetryPolicy,
    find_jobs,
    get_job,
    idempotent_task,
)
from celery_idem.django.models import Outbox
from celery_idem.model.codec import dumps, loads
from celery_idem.model.keys import canonical

from ..support import ledger, tasks
from ..support.tasks import add, echo

in_memory = pytest.mark.stores("memory")
ID = UUID("12345678-1234-5678-1234-567812345678")
NOON = datetime(2030, 1, 1, 12, tzinfo=timezone.utc)


class Colour(str, enum.Enum):
    RED = "red"


@idempotent_task
def order(number: int, customer: "UUID | None" = None, *, amount: Decimal = Decimal(1), note: Optional[str] = ""):  # noqa: UP045
    return [number, customer, amount, note]


@idempotent_task(key="number")
def keyed(number, extra=None):
    ledger.note("keyed", [number, extra])


@idempotent_task(key=lambda event: event.get("id"))
def webhook(event):
    pass


@idempotent_task(bind=True)
def bound(self, tags):
    return self.request.id


@idempotent_task(key=PER_CALL)
def reset_password(user):
    ledger.note("reset", user)


@idempotent_task
def tick(size=10):
    ledger.note("tick")


@idempotent_task(retry=RetryPolicy(wait=0))
def sender(name):
    reset_password.delay("ann")
    reset_password.delay("ann")
    tick.delay()
    if ledger.note("sender") == 1:
        raise ConnectionError


def redefine(site, function, **options):
    """Stands for a deploy: the task named "changing" gets a new body."""
    site.app.tasks.pop("changing", None)
    site.engine.configs._configs.clear()
    return site.app.task(function, base=IdempotentTask, name="changing", shared=False, **options)


@in_memory
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda: add.delay(1, 2), lambda: add.delay(y=2, x=1)),
        (lambda: echo.delay({"a": 1, "b": (2, 3)}), lambda: echo.delay({"b": [2, 3], "a": 1})),
        (lambda: echo.delay({1: "a"}), lambda: echo.delay({"1": "a"})),
        (lambda: echo.delay(Colour.RED), lambda: echo.delay("red")),
        (lambda: echo.delay(Decimal("1.50")), lambda: echo.delay(Decimal("1.5"))),
        (lambda: echo.delay(NOON), lambda: echo.delay(NOON.astimezone(timezone(timedelta(hours=2))))),
        (lambda: order.delay(42), lambda: order.delay("42")),
        (lambda: order.delay(42), lambda: order.delay(42, None, amount="1.00", note="")),
        (lambda: order.delay(42, ID), lambda: order.delay(42, ID.hex.upper())),
        (lambda: order.delay(42, amount=0.1), lambda: order.delay(42, amount=Decimal("0.10"))),
        (lambda: order.delay(42, note=7), lambda: order.delay(42, note="7")),
        (lambda: keyed.delay(1, "x"), lambda: keyed.delay(number=1, extra="y")),
        (lambda: webhook.delay({"id": 1, "try": 1}), lambda: webhook.delay({"id": 1, "try": 2})),
    ],
)
def test_spelling_does_not_matter(local, first, second):
    assert first().id == second().id


@in_memory
def test_values_that_differ_are_different_jobs(local):
    values = [1, "1", True, 1.5, Decimal(1), [1], {"1": 1}, None, "null", b"1", ID, str(ID), NOON, NOON.date()]
    values += [Decimal("1." + "0" * 40 + "1"), NOON.replace(tzinfo=None)]
    assert len({echo.delay(value).id for value in values}) == len(values)
    assert len({order.delay(number).id for number in (4, 4.5, "4.5", "four")}) == 4


@in_memory
def test_keys_are_the_same_in_every_release(site, local):
    def named(name, task):
        return site.app.task(name=name, base=IdempotentTask, shared=False, key=task.key)(task.run)

    add, echo = named("tests.tasks.add", tasks.add), named("tests.tasks.echo", tasks.echo)
    jobs = [
        add.delay(1, 2),
        echo.delay({"é": [ID, Decimal("1.50"), NOON, b"\xff", date(2030, 1, 1), 0.5]}),
        named("tests.test_keys.keyed", keyed).delay(7),
        echo.apply_async([1], idempotency_key="request-1"),
    ]
    assert [job.snapshot.key for job in jobs] == [
        "0b7443db17dbbd6dc5ac5f8b6f0c33a4",
        "803737cf16f72c668ed266218f1b5155",
        "15be7ae4d5ae81480efcb80cffd5d024",
        "0cd4f0e853f675d2e2f3598587c74d06",
    ]


def test_another_process_with_another_hash_seed_sends_the_same_job(site):
    code = f"from {__name__} import bound; print(bound.delay({{k: 1 for k in set('abcdefgh')}}).id)"
    senders = [site.python(code, env={"PYTHONHASHSEED": seed}) for seed in "12"]
    assert [sender.wait(60) for sender in senders] == [0, 0]
    assert {sender.output().split()[-1] for sender in senders} == {job.id for job in find_jobs(task=bound)}
    assert find_jobs(task=bound).count() == 1


@pytest.mark.parametrize("value", [ID, Decimal("19.990"), NOON, b"\x00\xff", "Zoë 🐍 \x00", float("inf")], ids=ascii)
def test_the_body_gets_the_values_that_were_sent(local, value):
    job = echo.delay(value)
    assert echo.delay(value).duplicate
    local.drain()
    assert (job.get(), type(job.get()), job.args) == (value, type(value), [value])


@in_memory
def test_a_model_instance_is_refused_by_name_before_anything_is_stored(local):
    with pytest.raises(BadArguments, match=r"tasks\.echo.*Outbox"):
        echo.delay(Outbox(pk=1))
    assert find_jobs().count() == 0


@in_memory
@pytest.mark.parametrize("event", [{}, {"id": ""}, {"id": []}, {"id": [None, ""]}, None])
def test_a_key_that_comes_out_empty_names_the_task_and_stores_nothing(local, event):
    with pytest.raises(BadArguments, match="webhook"):
        webhook.delay(event)
    assert find_jobs().count() == 0
    assert webhook.delay({"id": 0}).id != webhook.delay({"id": False}).id


@in_memory
def test_a_call_that_does_not_fit_is_refused_at_once(local):
    with pytest.raises(TypeError, match=r"add\(x, y\).*missing"):
        add.delay(1)


def test_keys_that_differ_only_in_case_are_two_jobs(local):
    for key in ("aB3", "Ab3"):
        keyed.delay(key)
        echo.apply_async([1], idempotency_key=key)
    assert local.drain() == 4


@in_memory
def test_two_tasks_never_share_a_key(local):
    assert echo.delay(1).id != keyed.delay(1).id != reset_password.delay(1).id
    assert echo.apply_async([1], idempotency_key="k").id != keyed.apply_async([1], idempotency_key="k").id


def test_an_explicit_key_with_other_arguments_is_a_conflict(local):
    first = add.apply_async([1, 2], idempotency_key="request-123")
    assert add.apply_async(kwargs={"x": 1, "y": 2}, idempotency_key="request-123") == first
    assert add.apply_async([1, 2], idempotency_key="request-124") != first
    with pytest.raises(KeyConflict):
        add.apply_async([1, 3], idempotency_key="request-123")
    with pytest.raises(BadArguments):
        add.apply_async([1, 3], idempotency_key="")


@in_memory
def test_with_a_key_the_other_arguments_are_those_of_the_call_that_queued_the_job(local):
    keyed.delay(1, "first")
    keyed.delay(1, "second")
    keyed(1, "third")
    assert ledger.values("keyed") == [[1, "first"]]


@in_memory
def test_per_call_tasks_and_calls_without_arguments_run_each_time(local):
    for _ in range(2):
        reset_password.delay("ann")
        tick.delay()
    assert local.drain() == 4


def test_a_retried_sender_repeats_none_of_its_per_call_calls(local):
    sender.delay("one")
    local.drain()
    assert (len(ledger.read("sender")), len(ledger.read("reset")), len(ledger.read("tick"))) == (2, 2, 1)
    sender.delay("two")
    local.drain()
    assert len(ledger.read("reset")) == 4


@in_memory
def test_keys_survive_a_move_to_another_module_and_a_new_optional_parameter(local, site):
    def before(number):
        return "old"

    def after(number, currency="EUR"):
        return currency

    after.__module__ = "shop.billing"
    assert redefine(site, before)(1) == "old"
    task = redefine(site, after)
    assert (task(1), task(1, "EUR"), task(1, "USD")) == ("old", "old", "USD")


def test_waiting_jobs_get_their_values_by_name_after_a_deploy_or_fail_visibly(local, site):
    def before(number, note):
        pass

    def broken(number, currency, note):
        pass

    def after(number, currency="EUR", note=""):
        return [number, currency, note]

    job = redefine(site, before).delay(1, "gift")
    redefine(site, broken)
    local.drain()
    assert job.failed()
    assert "currency" in str(job.result)
    redefine(site, after)
    job.retry()
    local.drain()
    assert job.get() == [1, "EUR", "gift"]


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary() | st.uuids()
scalars |= st.decimals(allow_nan=False) | st.datetimes() | st.dates()
values = st.recursive(scalars, lambda inner: st.tuples(inner, inner) | st.dictionaries(st.integers(), inner))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(values)
def test_a_value_has_the_key_of_what_a_worker_receives(value):
    assert canonical(value) == canonical(loads(dumps(value)))


@in_memory
def test_annotated_star_parameters_are_keyed_as_their_type(local, site):
    @site.app.task(base=IdempotentTask, shared=False)
    def settle(note, *order_ids: int, **amounts: Decimal):
        pass

    assert settle.delay("1", "42", fee="1.50") == settle.delay("1", 42, fee=Decimal("1.5"))
    assert settle.delay(note="1") != settle.delay(note=1)


@in_memory
def test_an_id_that_was_kept_as_a_uuid_finds_its_job(local):
    for job in (echo.delay(1), echo.apply_async([2], task_id=str(ID))):
        assert get_job(UUID(job.id)) == get_job(str(UUID(job.id))) == job


@in_memory
@pytest.mark.parametrize(
    "annotation", [Annotated[int, "an order, by id"], Annotated[int, 1] | None, "Annotated[int, Gt(0)]"]
)
def test_a_type_inside_annotated_counts(local, site, annotation):
    @site.app.task(base=IdempotentTask, shared=False)
    def ship(order_id: annotation):
        pass

    assert ship.delay("42") == ship.delay(42)


def test_a_decorator_or_a_base_class_may_change_the_arguments(local, site):
    class Tenant(IdempotentTask):
        def __call__(self, *args, tenant, **kwargs):
            return [tenant, super().__call__(*args, **kwargs)]

    def with_session(function):
        @wraps(function)
        def wrapper(*args, **kwargs):
            return function("session", *args, **kwargs)

        return wrapper

    def body(session: str, order: int):
        return [session, order]

    def task(name, function, base=IdempotentTask, **options):
        return site.app.task(name=name, base=base, shared=False, **options)(function)

    injected, keyed = task("injected", with_session(body)), task("keyed", with_session(body), key="order")
    jobs = [injected.delay(order=1), injected.delay(order=2), keyed.delay(order=3)]
    jobs.append(task("untyped", echo.run, Tenant, typing=False).delay(4, tenant="acme"))
    assert injected.delay(order=1).duplicate
    local.drain()
    assert [job.get() for job in jobs] == [["session", 1], ["session", 2], ["session", 3], ["acme", 4]]
    with pytest.raises(BadArguments, match="by keyword"):
        keyed.delay(3)


@in_memory
def test_false_does_not_become_text(local, site):
    @site.app.task(base=IdempotentTask, shared=False)
    def greet(title: str):
        return title

    assert greet(False) is False
