"""asyncpg. Usage: asyncpg_client.py URL, with an order on each line of input (see client_test.go)."""
import asyncio
import json
import sys
from datetime import datetime
from decimal import Decimal
from uuid import UUID

import asyncpg

UPDATE = "UPDATE seats SET holder = $1 WHERE id = $2"
ON_CONFLICT = " ON CONFLICT (id) DO UPDATE SET holder = excluded.holder"
TICKET = (UUID("6f1c2a9e-0b7d-4c55-9a31-5d2e8f40b7c3"), datetime.fromisoformat("2030-05-17T21:30+02:00"), "Grün", Decimal("12.50"))


async def tour(conn):
    join = "INSERT INTO users (name, credit) VALUES ($1, 100) RETURNING id"
    ann, bob = await conn.fetchval(join, "ann"), await conn.fetchval(join, "bob")
    await conn.execute("DELETE FROM users WHERE id = $1", bob)
    async with conn.transaction():
        credit = await conn.fetchval("SELECT credit FROM users WHERE id = $1 FOR UPDATE", ann)
        await conn.execute("UPDATE users SET credit = $1 WHERE id = $2", credit - 30, ann)
        choice = conn.transaction()
        await choice.start()
        await conn.execute(UPDATE, "ann", 15)
        await choice.rollback()
        await conn.execute(UPDATE, "ann", 3)
    await conn.copy_records_to_table("notes", columns=["user_id", "body"], records=[(ann, f"note {i}") for i in range(500)])
    async with conn.transaction():
        assert len([note async for note in conn.cursor("SELECT body FROM notes")]) == 500


async def run(conn, way, holder, seats):
    async def nested(*row):
        async with conn.transaction():
            await conn.execute(UPDATE, *row)

    if way == "tour":
        await tour(conn)
    elif way == "unnest":
        await conn.execute("INSERT INTO seats (holder, id) SELECT $1, unnest($2::int[])" + ON_CONFLICT, holder, seats)
    elif way == "batch":  # a transaction by itself
        await conn.executemany(UPDATE, [(holder, seat) for seat in seats])
    else:
        one_seat = {
            "plain": lambda *row: conn.execute(UPDATE, *row),
            "prepared": (await conn.prepare(UPDATE)).fetchval,
            "nested": nested,
            "upsert": lambda *row: conn.execute("INSERT INTO seats (holder, id) VALUES ($1, $2)" + ON_CONFLICT, *row),
            "typed": lambda *row: conn.execute(
                "UPDATE tickets SET holder = $1 WHERE id = $2 AND show = $3 AND starts = $4 AND section = $5 AND price = $6", *row, *TICKET
            ),
        }[way]
        async with conn.transaction():
            for seat in seats:
                await one_seat(holder, seat)


async def main():
    async with asyncpg.create_pool(sys.argv[1], min_size=1, max_size=1) as pool:
        for line in sys.stdin:
            async with pool.acquire() as conn:
                reply = {}
                try:
                    await run(conn, **json.loads(line))
                except asyncpg.PostgresError as e:
                    reply = dict(code=e.sqlstate, message=e.message, detail=e.detail, hint=e.hint, constraint=e.constraint_name)
                reply["pid"] = await conn.fetchval("SELECT pg_backend_pid()")
            print(json.dumps(reply), flush=True)


asyncio.run(main())
