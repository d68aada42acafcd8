import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from celery_idem.ops.cli import idem
from celery_idem.ops.masks import showing_data


@pytest.fixture(autouse=True)
def with_the_data_permission():
    with showing_data():
        yield


@pytest.fixture
def cli(local):
    def run(*args, status=0, input=None, app=local.engine.app, env=None):
        result = CliRunner().invoke(idem, args, input, env, False, obj=SimpleNamespace(app=app))
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in args else result.output

    return run
