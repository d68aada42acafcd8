"""Where Celery calls in: the task class, its messages and canvases, and the hooks into a worker."""
