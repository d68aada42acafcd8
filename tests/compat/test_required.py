"""A worker refuses a Celery that lacks a name which the library uses or overrides."""

import ast
import re
from inspect import getsource, iscode, isfunction, unwrap
from pkgutil import resolve_name

import pytest
from celery import Task
from celery.worker.request import Request

from celery_idem import ConfigError
from celery_idem.bridge import messages
from celery_idem.compat import consuming, internals, offline, required, workers
from celery_idem.harness import Harness


def entries(table):
    return [(path, name) for path, names in table.items() for name in names.split()]


def refusal(path, name):
    return pytest.raises(ConfigError, match=re.escape(f"needs {path.replace(':', '.')}.{name}, which Celery"))


def renamed(value, name):
    if iscode(value):
        return value.replace(co_names=renamed(value.co_names, name), co_consts=renamed(value.co_consts, name))
    if isinstance(value, tuple):
        return tuple(renamed(each, name) for each in value)
    return "renamed" if isinstance(value, str) and value == name else value


def test_the_installed_celery_has_every_name():
    required.verify()


@pytest.mark.parametrize(("path", "name"), entries(required.DEFINED))
def test_a_missing_attribute_is_named(path, name):
    owner = resolve_name(path)
    with pytest.MonkeyPatch.context() as patch, refusal(path, name):
        (patch.delitem if isinstance(owner, dict) else patch.delattr)(owner, name)
        required.verify()


@pytest.mark.parametrize(("path", "name"), entries(required.MENTIONED))
def test_a_renamed_attribute_of_instances_is_named(path, name):
    functions = [unwrap(value) for value in vars(resolve_name(path)).values() if isfunction(value)]
    with pytest.MonkeyPatch.context() as patch, refusal(path, name):
        for function in functions:
            patch.setattr(function, "__code__", renamed(function.__code__, name))
        required.verify()


def test_every_private_name_and_every_override_is_checked():
    nodes = [
        node for module in (consuming, internals, offline, workers) for node in ast.walk(ast.parse(getsource(module)))
    ]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
    names = {name for name in used if re.match("_[a-z]", name)} - {"_end"}
    for base, classes in ((Request, (consuming.Message, messages.Call, messages.Wake)), (Task, (internals.Traced,))):
        names |= {name for each in classes for name in vars(each) if name in vars(base) and name[:2] != "__"}
    assert names - {name for _, name in entries(required.DEFINED) + entries(required.MENTIONED)} == set()


@pytest.mark.stores("redis")
def test_a_worker_refuses_to_start_and_names_what_is_missing(site):
    worker = site.python("""
from celery.worker.control import Panel
from celery.worker.request import Request
del Request._announce_cancelled, Panel.data["revoke"]
app.worker_main(["worker", "--pool=solo"])
""")
    assert worker.wait(60) != 0
    assert "Panel.data.revoke, celery.worker.request.Request._announce_cancelled, which" in worker.output()


def test_the_harness_refuses_a_celery_whose_broker_it_cannot_replace(monkeypatch):
    app = resolve_name("celery:Celery")(set_as_current=False, fixups=[])
    app.conf.idem = {"store": "unix:///absent"}
    monkeypatch.delattr(type(app), "_connection")
    with refusal("celery.app.base:Celery", "_connection"), Harness(app):
        pass
