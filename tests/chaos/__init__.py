"""Faults, and the servers to inflict them on. `python -m tests.chaos --help` describes the chaos run."""
