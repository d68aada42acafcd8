"""The class behind the fixture `idem`, for tests that do not use pytest."""

from .testing.harness import Crash, Harness

__all__ = ["Crash", "Harness"]
