"""Django settings for the systems that use a database."""

import json
import os

import pymysql

pymysql.install_as_MySQLdb()
SETUP = json.loads(os.environ["BENCH"])
SECRET_KEY = "benchmarks"
DATABASES = {"default": SETUP["database"]}
INSTALLED_APPS = ["celery_idem.django" if SETUP["system"] == "idem" else "django_celery_results"]
