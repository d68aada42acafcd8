"""Django settings for the tests and for the processes that they start."""

import json
import os

import pymysql

pymysql.install_as_MySQLdb()

SECRET_KEY = "tests"
USE_TZ = True
TIME_ZONE = os.environ.get("TZ", "UTC")
INSTALLED_APPS = ["celery_idem.django"]
DATABASES = json.loads(os.environ["IDEM_TEST_DATABASES"])
