from django.db import migrations, models


class Migration(migrations.Migration):
    operations = [
        migrations.SeparateDatabaseAndState(  # the table is there already
            state_operations=[migrations.CreateModel("Seat", [("id", models.IntegerField(primary_key=True))], {"db_table": "seats"})]
        ),
        migrations.CreateModel(
            "Price", [("id", models.BigAutoField(primary_key=True)), ("cents", models.IntegerField(null=True))], {"db_table": "prices"}
        ),
        migrations.AddField("Seat", "price", models.ForeignKey("Price", models.PROTECT, null=True, db_index=False)),
    ]
