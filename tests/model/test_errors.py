"""A job's error comes back as its own class, with its attributes."""

import errno
import subprocess
from datetime import timedelta
from http import HTTPStatus

import pydantic
import pytest
from django.core.exceptions import ValidationError

from celery_idem import RetryPolicy, idempotent_task
from celery_idem.model import codec


class Declined(Exception):
    def __init__(self, card, *, code, details=None):
        super().__init__(f"{card} was declined")
        self.code, self.details = code, details


class Throttled(Exception):
    __slots__ = ("wait",)

    def __init__(self, wait):
        self.wait = wait

    def __str__(self):
        return f"wait {self.wait.seconds} s"


class BadReply(Exception):
    def __init__(self, response, status):
        self.response, self.status = response, status

    def __str__(self):
        return f"{self.response.__class__.__name__} {self.status.phrase}"


ERRORS = {
    "keywords": (Declined("visa", code=51, details={1: ("a", {2})}), ["code", "details", "args"]),
    "slots": (Throttled(timedelta(seconds=3)), ["wait"]),
    "os": (FileNotFoundError(errno.ENOENT, "No such file", "a.csv"), ["errno", "strerror", "filename"]),
    "process": (subprocess.CalledProcessError(2, ["ls"], stderr=b"\xff"), ["returncode", "cmd", "stderr"]),
    "unicode": (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"), ["object", "start", "reason"]),
    "tuple key": (KeyError((1, 2)), ["args"]),
    "django": (ValidationError({"age": [ValidationError("Too young")]}), ["message_dict"]),
}


@idempotent_task(retry=RetryPolicy(attempts=1))
def raises(name):
    raise ERRORS[name][0]


@pytest.mark.stores("memory", "redis")
def test_an_error_keeps_its_class_text_and_attributes_whatever_its_constructor_takes(local):
    jobs = {name: raises.delay(name) for name in ERRORS}
    local.drain()
    for name, (error, attributes) in ERRORS.items():
        loaded = jobs[name].result
        assert (type(loaded), str(loaded)) == (type(error), str(error))
        assert [getattr(loaded, each) for each in attributes] == [getattr(error, each) for each in attributes]


def test_an_attribute_that_cannot_be_stored_is_none_and_takes_nothing_else_with_it():
    loaded = codec.load_error(codec.dump_error(BadReply(object(), HTTPStatus.GONE)))
    assert isinstance(loaded, BadReply)
    assert (str(loaded), loaded.response, loaded.status) == ("object Gone", None, HTTPStatus.GONE)


def test_a_large_attribute_is_not_stored():
    failure = codec.dump_error(Declined("visa", code=51, details="x" * 10**6))
    assert len(failure.attributes) < 100
    assert codec.load_error(failure).code == 51


def test_an_error_that_python_cannot_make_is_caught_by_its_base_class():
    with pytest.raises(pydantic.ValidationError) as caught:
        pydantic.TypeAdapter(int).validate_python("x")
    loaded = codec.load_error(codec.dump_error(caught.value))
    assert isinstance(loaded, ValueError)
    assert (type(loaded).__name__, str(loaded)) == ("ValidationError", str(caught.value))
