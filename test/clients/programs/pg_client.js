// node-postgres. Usage: pg_client.js URL, with an order on each line of input (see client_test.go).
const { createInterface } = require('node:readline');
const { pipeline } = require('node:stream/promises');
const { Client, DatabaseError, escapeLiteral } = require('pg');
const copy = require('pg-copy-streams');

const UPDATE = 'UPDATE seats SET holder = $1 WHERE id = $2';
const ON_CONFLICT = ' ON CONFLICT (id) DO UPDATE SET holder = excluded.holder';
const TICKET = ['6f1c2a9e-0b7d-4c55-9a31-5d2e8f40b7c3', new Date('2030-05-17T21:30+02:00'), 'Grün', 12.5];

const client = new Client(process.argv[2]);
const first = async (...query) => (await client.query(...query)).rows[0];

async function transaction(work) {
  await client.query('BEGIN');
  try {
    await work();
    await client.query('COMMIT');
  } catch (error) {
    await client.query('ROLLBACK');
    throw error;
  }
}

async function tour() {
  const join = 'INSERT INTO users (name, credit) VALUES ($1, 100) RETURNING id';
  const ann = await first(join, ['ann']);
  const bob = await first(join, ['bob']);
  await client.query('DELETE FROM users WHERE id = $1', [bob.id]);
  await transaction(async () => {
    const { credit } = await first('SELECT credit FROM users WHERE id = $1 FOR UPDATE', [ann.id]);
    await client.query('UPDATE users SET credit = $1 WHERE id = $2', [credit - 30, ann.id]);
    await client.query('SAVEPOINT choice');
    await client.query(UPDATE, ['ann', 15]);
    await client.query('ROLLBACK TO choice');
    await client.query(UPDATE, ['ann', 3]);
  });
  const notes = Array.from({ length: 500 }, (_, i) => `${ann.id}\tnote ${i}\n`);
  await pipeline(notes, client.query(copy.from('COPY notes (user_id, body) FROM STDIN')));
}

const oneSeat = {
  plain: (values) => client.query(UPDATE, values),
  prepared: (values) => client.query({ name: 'book', text: UPDATE, values }),
  nested: async (values) => {
    await client.query('SAVEPOINT seat');
    await client.query(UPDATE, values);
    await client.query('RELEASE seat');
  },
  upsert: (values) => client.query('INSERT INTO seats (holder, id) VALUES ($1, $2)' + ON_CONFLICT, values),
  typed: (values) => client.query(
    'UPDATE tickets SET holder = $1 WHERE id = $2 AND show = $3 AND starts = $4 AND section = $5 AND price = $6', [...values, ...TICKET]),
};

function run({ way, holder, seats }) {
  switch (way) {
    case 'tour':
      return tour();
    case 'unnest':
      return client.query('INSERT INTO seats (holder, id) SELECT $1, unnest($2::int[])' + ON_CONFLICT, [holder, seats]);
    case 'simple': // several statements in one text are a transaction by themselves
      return client.query(seats.map((seat) => `UPDATE seats SET holder = ${escapeLiteral(holder)} WHERE id = ${Number(seat)}`).join('; '));
    default:
      return transaction(async () => {
        for (const seat of seats) await oneSeat[way]([holder, seat]);
      });
  }
}

async function main() {
  await client.connect();
  for await (const line of createInterface({ input: process.stdin })) {
    let reply = {};
    try {
      await run(JSON.parse(line));
    } catch (error) {
      if (!(error instanceof DatabaseError)) throw error;
      const { code, message, detail, hint, constraint } = error;
      reply = { code, message, detail, hint, constraint };
    }
    console.log(JSON.stringify({ ...reply, ...(await first('SELECT pg_backend_pid() AS pid')) }));
  }
  await client.end();
}

main();
