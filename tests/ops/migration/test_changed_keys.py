"""`idem migrate` names the tasks whose keys change, and converts nothing until a person agrees."""

from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from celery_idem import PER_CALL, IdempotentTask
from celery_idem.ops.cli import idem
from celery_idem.stores.format1 import Stage

from ...model.test_keyed_calls import body, in_the_call, ship

pytestmark = pytest.mark.stores("redis")


def migrate(site, *args, input=None):
    return CliRunner().invoke(idem, ["migrate", *args], input, obj=SimpleNamespace(app=site.app))


def define(site, name, function, **options):
    site.app.task(name=name, base=IdempotentTask, shared=False, **options)(function)


@pytest.mark.parametrize(("args", "answer"), [(["--yes"], None), ([], "y\n")])
def test_it_names_them_and_asks_first(old, args, answer):
    site = old.site
    define(site, "changes.model", ship, pydantic=True)
    define(site, "changes.decorated", in_the_call(body))
    define(site, "stays.plain", body)
    define(site, "stays.converted", ship, pydantic=True, key=PER_CALL)
    old.load()
    refused = migrate(site, input="n\n")
    assert (refused.exit_code, site.engine.store.format1().stage()) == (1, Stage.OPEN)
    agreed = migrate(site, *args, input=answer)
    assert (agreed.exit_code, site.engine.store.format1().stage()) == (0, Stage.DONE)
    for output in (refused.output, agreed.output):
        assert ("changes.model:" in output, "changes.decorated:" in output, "stays." in output) == (True, True, False)
    assert migrate(site).output.strip() == "There is nothing to convert."


@pytest.mark.stores("sqlite")
def test_an_empty_store_needs_no_answer(old):
    define(old.site, "changes.model", ship, pydantic=True)
    assert migrate(old.site).output.strip() == "There is nothing to convert."


def test_with_scopes_it_names_every_keyed_task(old):
    old.site.configure({"scope": lambda: None})
    define(old.site, "changes.scoped", body)
    old.load()
    assert "changes.scoped: its keys now have a scope" in migrate(old.site, input="n\n").output
