"""A project on django-tenants, which runs in processes of its own."""
