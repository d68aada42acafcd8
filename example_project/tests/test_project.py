"""The project as a whole."""

import pytest
from django.core.management import call_command


def test_the_checks_pass_and_no_migration_is_missing():
    call_command("check", fail_level="WARNING")
    call_command("makemigrations", check=True, dry_run=True)


@pytest.mark.parametrize("page", ["", "shop/product/", "shop/order/", "shop/auditentry/"])
def test_the_admin_opens(admin_client, page):
    assert admin_client.get(f"/admin/{page}").status_code == 200
