"""Settings for trying the shop on one machine. Set SHOP_REDIS to a URL to use Redis as store and broker."""

import os
from datetime import timedelta
from pathlib import Path

from celery_idem import Limit, RetryPolicy

DATA = Path(os.environ.get("SHOP_DATA", Path(__file__).resolve().parent.parent))
REDIS = os.environ.get("SHOP_REDIS")
PREFIX = os.environ.get("SHOP_PREFIX", "shop")

CELERY_IDEM = {
    "store": REDIS or "django",
    "prefix": PREFIX,
    "lease": 5,  # Shorter than the default, so that you can watch a killed worker's jobs come back.
    "tasks": {  # A task that is not named here uses Celery's default queue.
        "shop.tasks.charge": {"queue": "critical"},
        "shop.tasks.refund": {"queue": "critical"},
        "shop.workflows.*": {"queue": "critical"},
        "shop.tasks.reserve": {"queue": "critical"},
        "shop.tasks.track_*": {"queue": "low", "limit": Limit(rate="10/s"), "retry": RetryPolicy(attempts=10)},
        "shop.tasks.import_*": {"queue": "low"},
    },
}
CELERY_IMPORTS = ["shop.workflows"]  # Celery finds only tasks.py by itself.
if REDIS:
    CELERY_BROKER_URL = REDIS
    CELERY_BROKER_TRANSPORT_OPTIONS = {"global_keyprefix": f"{PREFIX}:"}
else:
    from . import sqlite_broker  # noqa: F401

    CELERY_BROKER_URL = f"sqla+sqlite:///{DATA / 'broker.sqlite3'}"
    CELERY_WORKER_PREFETCH_MULTIPLIER = 0  # With a limit, a worker on this broker pauses for seconds.

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "celery_idem.django",
    "shop",
]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": DATA / "shop.sqlite3",
        # What SQLite needs when several processes write.
        "OPTIONS": {
            "transaction_mode": "IMMEDIATE",
            "timeout": 20,
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL",
        },
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
EMAIL_BACKEND = "django.core.mail.backends.filebased.EmailBackend"
EMAIL_FILE_PATH = DATA / "mail"
OUTSIDE_DATABASE = DATA / "outside.sqlite3"
WEBHOOK_SECRET = "not-for-production"
TRANSFER_TIMEOUT = timedelta(days=3)
LATE_TRANSFERS = timedelta(days=90)  # For this long afterwards, money that still comes is sent back.
LARGE_REFUND_CENTS = 10_000

SECRET_KEY = "not-for-production"
DEBUG = os.environ.get("SHOP_DEBUG", "1") == "1"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "config.urls"
STATIC_URL = "static/"
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
