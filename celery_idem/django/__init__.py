"""The Django app: the SQL store, the outbox, the admin pages and the system checks."""
