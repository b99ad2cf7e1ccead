"""psycopg 3. Usage: psycopg_client.py URL, with an order on each line of input (see client_test.go)."""
import json
import sys
from datetime import datetime
from decimal import Decimal
from uuid import UUID

import psycopg

UPDATE = "UPDATE seats SET holder = %s WHERE id = %s"
ON_CONFLICT = " ON CONFLICT (id) DO UPDATE SET holder = excluded.holder"
TICKET = (UUID("6f1c2a9e-0b7d-4c55-9a31-5d2e8f40b7c3"), datetime.fromisoformat("2030-05-17T21:30+02:00"), "Grün", Decimal("12.50"))

conn = psycopg.connect(sys.argv[1], autocommit=True)


def tour():
    join = "INSERT INTO users (name, credit) VALUES (%s, 100) RETURNING id"
    (ann,) = conn.execute(join, ["ann"]).fetchone()
    (bob,) = conn.execute(join, ["bob"]).fetchone()
    conn.execute("DELETE FROM users WHERE id = %s", [bob])
    with conn.transaction():
        (credit,) = conn.execute("SELECT credit FROM users WHERE id = %s FOR UPDATE", [ann]).fetchone()
        conn.execute("UPDATE users SET credit = %s WHERE id = %s", [credit - 30, ann])
        with conn.transaction(force_rollback=True):
            conn.execute(UPDATE, ["ann", 15])
        conn.execute(UPDATE, ["ann", 3])
    with conn.cursor().copy("COPY notes (user_id, body) FROM STDIN") as copy:
        for i in range(500):
            copy.write_row([ann, f"note {i}"])
    with conn.transaction(), conn.cursor("notes") as notes:
        assert sum(1 for _ in notes.execute("SELECT body FROM notes")) == 500


def nested(row):
    with conn.transaction():
        conn.execute(UPDATE, row)


ONE_SEAT = {
    "plain": lambda row: conn.execute(UPDATE, row, prepare=False),
    "prepared": lambda row: conn.execute(UPDATE, row, prepare=True),
    "simple": lambda row: psycopg.ClientCursor(conn).execute(UPDATE, row),
    "nested": nested,
    "upsert": lambda row: conn.execute("INSERT INTO seats (holder, id) VALUES (%s, %s)" + ON_CONFLICT, row),
    "typed": lambda row: conn.execute(
        "UPDATE tickets SET holder = %s WHERE id = %s AND show = %s AND starts = %s AND section = %s AND price = %s", row + TICKET
    ),
}


def run(way, holder, seats):
    rows = [(holder, seat) for seat in seats]
    if way == "tour":
        tour()
    elif way == "unnest":
        conn.execute("INSERT INTO seats (holder, id) SELECT %s, unnest(%s::int[])" + ON_CONFLICT, [holder, seats])
    elif way == "pipeline":
        with conn.pipeline():  # a transaction by itself
            for row in rows:
                conn.execute(UPDATE, row)
    elif way == "batch":
        with conn.transaction():
            conn.cursor().executemany(UPDATE, rows)
    else:
        with conn.transaction():
            for row in rows:
                ONE_SEAT[way](row)


for line in sys.stdin:
    reply = {}
    try:
        run(**json.loads(line))
    except psycopg.Error as e:
        if e.sqlstate is None:
            raise
        d = e.diag
        reply = dict(code=e.sqlstate, message=d.message_primary, detail=d.message_detail, hint=d.message_hint, constraint=d.constraint_name)
    (reply["pid"],) = conn.execute("SELECT pg_backend_pid()").fetchone()
    print(json.dumps(reply), flush=True)
