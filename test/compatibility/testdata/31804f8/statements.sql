UPDATE seats SET n = 1 WHERE id = 1
update SEATS set N=n+1 where ID=1 /* a comment */
UPDATE "seats" SET "n" = -1 WHERE "seats"."id" = 1 RETURNING "seats"."id", "seats"."n" AS "a b"
UPDATE public.seats AS s SET n = NULL WHERE s.id = '1'::int AND 1 = 1
UPDATE ONLY seats SET n = CASE WHEN n IS NOT NULL THEN 1.5e0 ELSE -2 END WHERE id = 1 AND true
UPDATE seats SET code = E'it\'s' || $x$y$x$ || U&'d\0061t' WHERE id = 1
UPDATE seats SET n = DEFAULT WHERE id IN (1, 1, 1)
UPDATE seats SET n = v.n FROM (VALUES (1, 2), (1, 3)) v (id, n) WHERE seats.id = v.id
DELETE FROM seats WHERE id = ANY (ARRAY[1, 1])
DELETE FROM seats WHERE id = ANY ('{1}'::int[]) AND n BETWEEN -5 AND 5 OR id = 1
SELECT * FROM seats WHERE id = 1 ORDER BY 1, 2 DESC LIMIT 1 FOR UPDATE
SELECT n AS "é", code FROM seats WHERE (id, n) IN ((1, 0), (1, 1)) FOR NO KEY UPDATE
SELECT s.id FROM seats s JOIN users u ON u.id = s.id WHERE s.id = 1 FOR SHARE OF s
INSERT INTO seats (id, n) VALUES (1, 1), (2, 2) ON CONFLICT (id) DO UPDATE SET n = excluded.n
INSERT INTO seats (id) SELECT unnest('{1}'::int[]) ON CONFLICT (id) DO NOTHING
WITH gone AS (DELETE FROM seats WHERE id = 1 RETURNING *) SELECT count(*) FROM gone
EXPLAIN (ANALYZE true) UPDATE seats SET n = 1 WHERE id = 1
