"""A Django project with one app. libpq's variables lead it to the database."""
import os
import sys

from django.conf import settings
from django.core.management import execute_from_command_line

sys.dont_write_bytecode = True
settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}},
    INSTALLED_APPS=["shop"],
    SECRET_KEY="unused",
)
execute_from_command_line()
