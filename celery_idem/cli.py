"""The command `celery -A proj idem`."""

import click


@click.group()
def idem() -> None:
    """See and mend jobs."""
