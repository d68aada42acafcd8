"""What depends on Celery's and kombu's private names, and the publishing of messages."""
