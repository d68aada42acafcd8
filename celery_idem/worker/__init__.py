"""Runs jobs: on a worker, in a direct call, or eagerly."""
