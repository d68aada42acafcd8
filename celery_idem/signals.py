"""Signals for a job's life, each sent after the change is stored, with `sender` (the task's name) and `job_id`."""

from celery.utils.dispatch import Signal

job_merged = Signal(name="job_merged", providing_args={"job_id"})
job_retried = Signal(name="job_retried", providing_args={"job_id", "error"})
job_failed = Signal(name="job_failed", providing_args={"job_id", "error"})
job_recovered = Signal(name="job_recovered", providing_args={"job_id", "error"})
