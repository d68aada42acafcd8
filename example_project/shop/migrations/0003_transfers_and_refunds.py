"""Payment by bank transfer, and refunds that a buyer asks for."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("shop", "0002_outcomes_and_upload_order")]

    operations = [
        migrations.AddField(
            model_name="order", name="charge_id", field=models.PositiveBigIntegerField(editable=False, null=True)
        ),
        migrations.AddField(
            model_name="order",
            name="refund",
            field=models.CharField(
                blank=True,
                choices=[
                    ("asked", "Asked"),
                    ("pending", "Waits for approval"),
                    ("granted", "Granted"),
                    ("refused", "Refused"),
                ],
                max_length=10,
            ),
        ),
        migrations.AlterField(
            model_name="order",
            name="status",
            field=models.CharField(
                choices=[
                    ("awaiting", "Awaiting"),
                    ("expired", "Expired"),
                    ("placed", "Placed"),
                    ("unresolved", "Unresolved"),
                    ("completed", "Completed"),
                    ("declined", "Declined"),
                    ("refunded", "Refunded"),
                ],
                default="placed",
                max_length=10,
            ),
        ),
    ]
