from django.contrib.postgres.operations import AddIndexConcurrently
from django.db import migrations, models


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("shop", "0001_prices")]
    operations = [AddIndexConcurrently("Seat", models.Index(fields=["price"], name="seats_by_price"))]
