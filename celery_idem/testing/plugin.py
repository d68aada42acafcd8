"""The pytest plugin, with the fixture `idem`: an empty store, no broker, and a clock that the test moves."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .harness import Harness


@pytest.fixture
def idem(request: pytest.FixtureRequest) -> Iterator["Harness"]:
    """Jobs wait until the test calls `idem.drain()`."""
    from .harness import Harness  # pytest loads this module for every project, also those that never use it.

    with Harness(commits=_set_up_database(request)) as harness:
        yield harness


def _set_up_database(request: pytest.FixtureRequest) -> bool:
    """Whether pytest-django gives this test a database. It is set up first, wherever the test names it."""
    if not request.config.pluginmanager.has_plugin("django"):
        return False
    named = [name for name in ("db", "transactional_db", "live_server") if name in request.fixturenames]
    if named or request.node.get_closest_marker("django_db"):
        request.getfixturevalue("db")  # Which is the transactional one, if the test asks for that anywhere.
        return True
    return bool(getattr(request.cls, "databases", None))
