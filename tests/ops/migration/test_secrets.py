"""Format 1 recorded errors in clear."""

from types import SimpleNamespace

import pytest

from celery_idem import find_jobs
from celery_idem.ops.migrate.command import migrate

from ..test_secrets import everything
from .test_old_release import as_old, ended  # noqa: F401

HAPPEN = """
from celery_idem.engine import Engine
from celery_idem.harness import Harness
from tests.ops.migration.secret_tasks import happen
with Harness(app, Engine.of(app).store) as idem:
    happen(idem)
"""


@pytest.mark.stores("redis")
def test_the_secrets_in_converted_errors_and_results_are_masked(old, as_old):  # noqa: F811
    old.site.configure(imports=["tests.ops.migration.secret_tasks"])
    ended(old.site.python(HAPPEN, **as_old))
    migrate(old.site.engine)
    shown = everything(SimpleNamespace(engine=old.site.engine))
    assert "hunter2" not in shown
    assert all(f"{user} cannot sign in with ********" in shown for user in ("resent", "nested", "forgotten"))
    (resent,) = find_jobs(arguments={"user": "resent"})
    assert resent.result.args == ("resent cannot sign in with hunter2-new",)
