"""Celery's private names are touched here and nowhere else, and `required` lists them. Publishing is here too."""
