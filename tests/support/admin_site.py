"""A Django site with the admin: its settings and, when it is run, its server on a free port of the loopback."""

import os
from pathlib import Path

from .settings import *  # noqa: F403
from .settings import DATABASES

FOLDER = Path(os.environ["IDEM_TEST_FOLDER"])
# Users live apart from the store, whose database outlasts the test.
DATABASES = {**DATABASES, "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": FOLDER / "users.sqlite3"}}
DATABASES = {alias: {**database, "ATOMIC_REQUESTS": True} for alias, database in DATABASES.items()}
INSTALLED_APPS = [f"django.contrib.{app}" for app in ("admin", "auth", "contenttypes", "sessions", "messages")]
INSTALLED_APPS += ["django.contrib.staticfiles", "celery_idem.django"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": PROCESSORS},
    }
]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
ROOT_URLCONF, STATIC_URL, DEBUG = "__main__", "/static/", True
USE_THOUSAND_SEPARATOR = True  # Which must not get into addresses or drawings.
USE_TZ, TIME_ZONE = False, "Asia/Tokyo"  # Pages show local time all the same.
USERS = {"viewer": ["view_job"], "actor": ["act_on_job"], "clerk": []}
USERS["operator"] = ["view_job", "view_job_data", "act_on_job"]

if __name__ == "__main__":
    from .worker_app import app

    app.set_default()
    app.loader.import_default_modules()

    from django.contrib import admin
    from django.contrib.auth.models import Permission, User
    from django.contrib.staticfiles.handlers import StaticFilesHandler
    from django.core.handlers.wsgi import WSGIHandler
    from django.core.management import call_command
    from django.core.servers.basehttp import run
    from django.urls import path

    from celery_idem.django import admin as dashboard

    dashboard.JobAdmin.patience = float(os.environ.get("IDEM_TEST_PATIENCE", dashboard.JobAdmin.patience))
    urlpatterns = [path("admin/", admin.site.urls)]
    call_command("migrate", verbosity=0)
    for name, permissions in USERS.items():
        user = User.objects.create_user(name, password=name, is_staff=True)
        user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    handler = StaticFilesHandler(WSGIHandler())
    run("127.0.0.1", 0, handler, threading=True, on_bind=lambda port: (FOLDER / "port").write_text(str(port)))
