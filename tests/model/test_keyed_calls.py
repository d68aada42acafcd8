"""A call is keyed by what its body will receive, and by nothing that had to be guessed."""

import inspect
from datetime import timedelta
from decimal import Decimal
from functools import partial, wraps
from itertools import count
from typing import Literal
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, SecretStr

from celery_idem import PER_CALL, BadArguments, ConfigError, Event, IdempotentTask, chain, find_jobs, idempotent_task

from ..support.tasks import echo

pytestmark = pytest.mark.stores("memory")
numbers = count()


@pytest.fixture
def task(local, site):
    def task(function, **options):
        return site.app.task(name=f"task{next(numbers)}", base=IdempotentTask, shared=False, **options)(function)

    return task


class Card(BaseModel):
    kind: Literal["card"] = "card"


class Cash(BaseModel):
    kind: Literal["cash"] = "cash"


class Order(BaseModel):
    id: int
    currency: str = "EUR"
    paid_by: Card | Cash | None = None
    token: SecretStr | None = None
    hidden: int = Field(0, exclude=True)
    lines: list[int] = Field(default_factory=list)
    trace: UUID = Field(default_factory=uuid4)


def ship(order: Order):
    return order.id


def bound_ship(self, order: Order):
    return order.id


@pytest.mark.parametrize("options", [{}, {"key": "order"}, {"key": lambda order: order}, {"bind": True}])
def test_calls_that_validate_to_one_model_are_one_job(local, task, options):
    shipping = task(bound_ship if "bind" in options else ship, pydantic=True, **options)
    same = [{"id": 1}, {"id": "1"}, {"id": 1, "currency": "EUR", "lines": ()}, {"id": 1, "ignored": 2}]
    assert len({shipping.delay(order) for order in same}) == 1
    flow = chain(echo.si({"id": "1"}), shipping.s()).delay()
    assert (local.drain(), flow.get()) == (2, 1)


def test_models_that_differ_are_two_jobs_even_where_their_dumps_are_equal(task):
    shipping = task(ship, pydantic=True)
    changes = [{}, {"token": "a"}, {"token": "b"}, {"hidden": 1}, {"paid_by": {"kind": "card"}}]
    changes += [{"paid_by": {"kind": "cash"}}, {"lines": [1]}, {"trace": str(uuid4())}]
    assert len({shipping.delay({"id": 1, **change}) for change in changes}) == len(changes)


def test_a_key_function_gets_the_model(task):
    shipping = task(ship, pydantic=True, key=lambda order: order.id)
    assert shipping.delay({"id": 1}) == shipping.delay({"id": "1", "currency": "USD"})


def test_the_tasks_own_pydantic_options_decide_and_an_invalid_call_is_refused(task):
    with pytest.raises(BadArguments, match=r"task\d+ are not valid"):
        task(ship, pydantic=True, pydantic_strict=True).delay({"id": "1"})
    assert find_jobs().count() == 0


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [(int, text, 742) for text in ("00742", " 742", "7_42", "+742", "٧٤٢")]
    + [(Decimal, text, Decimal(742)) for text in ("00742", "7_42", "742 ", "742e0")]
    + [(UUID, int("1" * 32), UUID("1" * 32))],
    ids=ascii,
)
def test_a_conversion_that_would_lose_something_is_not_made(task, kind, text, value):
    @task
    def deliver(postcode: kind):
        return postcode

    assert (deliver(text), deliver(value), deliver(str(value))) == (text, value, value)
    assert find_jobs().count() == 2


def in_the_call(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function("session", *args, **kwargs)

    return wrapper


def beforehand(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        args = ("session",) + args  # noqa: RUF005
        return function(*args, **kwargs)

    return wrapper


def through_partial(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return partial(function, "session", *args)(**kwargs)

    return wrapper


def by_name(function):
    @wraps(function)
    def wrapper(order, note=""):
        return function("session", order, note)

    return wrapper


def logged(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        print("calling", *args)
        return function(*args, **kwargs)

    return wrapper


def body(session: str, order: int, note: str = ""):
    return [session, order, note]


@pytest.mark.parametrize("decorator", [in_the_call, beforehand, through_partial, by_name])
@pytest.mark.parametrize("key", [None, "order"])
def test_under_a_decorator_that_adds_a_positional_argument_nothing_is_guessed(task, decorator, key):
    charge = task(logged(decorator(body)), key=key)
    for call in ([1], [1, "gift"]):
        with pytest.raises(BadArguments, match="by keyword"):
            charge.delay(*call)
    assert [charge(order=n, note="gift") for n in (1, "2")] == [["session", 1, "gift"], ["session", 2, "gift"]]
    assert task(decorator(body), key=PER_CALL)(1, "7") == ["session", 1, "7"]


def test_a_wrapper_that_states_its_signature_or_adds_nothing_is_trusted(task):
    stated = in_the_call(body)
    stated.__signature__ = inspect.signature(partial(body, "session"))
    charge, plain = task(stated, key="order"), task(logged(body), key="order")
    assert charge.delay(1, "gift") == charge.delay(order="1") != charge.delay(2, "gift")
    assert plain.delay("a", 1) == plain.delay("b", order=1)


@pytest.mark.parametrize("key", [None, ""])
def test_a_request_key_that_is_written_out_must_have_a_value(local, key):
    def as_a_step(**options):
        chain(echo.si(1).set(**options)).delay()

    for send in (partial(echo.apply_async, [1]), chain(echo.si(1)).apply_async, as_a_step):
        with pytest.raises(BadArguments, match="leave the option out"):
            send(idempotency_key=key)
    assert find_jobs().count() == 0


def subscriber(**options):
    return idempotent_task(name=f"subscriber{next(numbers)}", **options)(body)


def test_a_subscriber_to_two_events_must_state_its_key(local):
    paid, refunded = Event("tests.keyed.paid"), Event("tests.keyed.refunded")
    notify = paid.subscribe(paid.subscribe(subscriber()))
    with pytest.raises(ConfigError, match=r"subscriber\d+ .*keyed\.paid.*keyed\.refunded.*PER_CALL"):
        refunded.subscribe(notify)
    assert refunded.publish("a", 1) == []


@pytest.mark.parametrize(
    ("options", "runs"), [({"key": PER_CALL}, 2), ({"ttl": 0}, 2), ({"ttl": timedelta(0)}, 2), ({"key": "order"}, 1)]
)
def test_a_subscriber_that_has_stated_it_runs_as_its_key_says(local, options, runs):
    events, notify = [Event(f"tests.keyed.{next(numbers)}") for _ in range(2)], subscriber(**options)
    for event in events:
        event.subscribe(notify)
    assert sum(event.publish("a", 1) and local.drain() for event in events) == runs
