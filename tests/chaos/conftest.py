from contextlib import ExitStack

import pytest


@pytest.fixture
def own():
    """Starts a server or proxy, and stops it after the test."""
    with ExitStack() as stack:
        yield stack.enter_context
