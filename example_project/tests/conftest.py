"""Every test gets a database, an empty job store (the fixture `idem`), and outside services of its own."""

import pytest


@pytest.fixture(autouse=True)
def shop(db, idem, settings, tmp_path):
    settings.OUTSIDE_DATABASE = tmp_path / "outside.sqlite3"
