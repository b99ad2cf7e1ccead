// Does as a suite of pg-boss's does: each round makes a schema and its tables, fills them, and drops them.
const PgBoss = require('pg-boss');

(async () => {
  for (let round = 0; round < 20; round++) {
    const schema = 'boss' + round;
    const boss = new PgBoss({ connectionString: process.env.DATABASE_URL, schema, supervise: false, schedule: false });
    await boss.start();
    for (const queue of ['mail', 'reports']) {
      await boss.createQueue(queue);
      for (let n = 0; n < 10; n++) await boss.send(queue, { n });
      const jobs = await boss.fetch(queue, { batchSize: 10 });
      await boss.complete(queue, jobs.slice(1).map(job => job.id));
      await boss.fail(queue, jobs[0].id);
      await boss.maintain();
      await boss.getDb().executeSql(`DELETE FROM ${schema}.job`);
      await boss.deleteQueue(queue);
    }
    await boss.getDb().executeSql(`DROP SCHEMA ${schema} CASCADE`);
    await boss.stop({ graceful: false });
  }
})();
