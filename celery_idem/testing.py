"""The pytest plugin, with the fixture `idem`: an empty store, no broker, and a clock that the test moves."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .harness import Harness


@pytest.fixture
def idem() -> Iterator["Harness"]:
    """Jobs wait until the test calls `idem.drain()`."""
    from .harness import Harness  # pytest loads this module for every project, also those that never use it.

    with Harness() as harness:
        yield harness
