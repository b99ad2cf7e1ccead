-- The suite that state-v1.json and baseline-v1.json were made from, with v1.yaml.
BEGIN; UPDATE a SET n = 1 WHERE id = 1; UPDATE b SET n = 1 WHERE id = 1; COMMIT;
BEGIN; UPDATE b SET n = 1 WHERE id = 1; UPDATE c SET n = 1 WHERE id = 1; COMMIT;
BEGIN; UPDATE c SET n = 1 WHERE id = 1; UPDATE a SET n = 1 WHERE id = 1 /* job.rb:7 */; COMMIT;
BEGIN; UPDATE d SET n = 1 WHERE id = 1; UPDATE d SET n = 1 WHERE id = 2; COMMIT;
BEGIN; UPDATE d SET n = 1 WHERE id = 2; UPDATE d SET n = 1 WHERE id = 1; COMMIT;
BEGIN; INSERT INTO orders (user_id) VALUES (1); SELECT FROM users WHERE id = 1 FOR UPDATE; COMMIT;
BEGIN; SELECT pg_advisory_xact_lock(1); UPDATE d SET n = 1 WHERE id = 1; UPDATE e SET n = 1 WHERE id = 1; COMMIT;
BEGIN; SELECT pg_advisory_xact_lock(1); UPDATE e SET n = 1 WHERE id = 1; UPDATE d SET n = 1 WHERE id = 1; COMMIT;
UPDATE e SET n = 2 WHERE n = 1;
BEGIN; ALTER TABLE b ADD x int; ALTER TABLE a ADD x int; ROLLBACK;
