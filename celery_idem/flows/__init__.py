"""What users compose jobs with: chains, groups, batches and events, and Celery's own canvases."""
