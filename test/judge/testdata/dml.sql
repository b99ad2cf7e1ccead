-- Every table has the rows 1 to 4, and every code is its row's id plus 100.
CREATE TABLE owners (id int PRIMARY KEY, code int UNIQUE, n int, ref int);
CREATE TABLE items (id int PRIMARY KEY, code int UNIQUE, n int, ref int REFERENCES owners ON DELETE CASCADE ON UPDATE CASCADE);
CREATE TABLE parts (id int PRIMARY KEY, code int UNIQUE, n int, ref int REFERENCES items ON DELETE SET NULL);
CREATE TABLE notes (id int PRIMARY KEY, code int UNIQUE, n int, ref int DEFAULT 4 REFERENCES parts ON DELETE SET DEFAULT);
CREATE TABLE badges (id int PRIMARY KEY, code int UNIQUE REFERENCES notes (code) ON DELETE SET NULL ON UPDATE CASCADE, n int, ref int);
CREATE TABLE trees (id int PRIMARY KEY, code int UNIQUE, n int, ref int REFERENCES trees ON DELETE CASCADE);
CREATE TABLE counters (id int PRIMARY KEY, code int UNIQUE, n int, ref int);
CREATE TABLE watched (id int PRIMARY KEY, code int UNIQUE, n int, ref int REFERENCES counters);
CREATE TABLE stamped (id int PRIMARY KEY, code int UNIQUE, n int, ref int REFERENCES owners ON DELETE CASCADE);
CREATE TABLE split (id int PRIMARY KEY, code int, n int, ref int REFERENCES owners ON DELETE SET NULL) PARTITION BY RANGE (id);
CREATE TABLE split_low PARTITION OF split FOR VALUES FROM (MINVALUE) TO (3);
CREATE TABLE split_high PARTITION OF split DEFAULT;
CREATE VIEW visible AS SELECT * FROM items WHERE n < 2;

INSERT INTO owners SELECT i, 100 + i, i % 3, NULL FROM generate_series(1, 4) i;
INSERT INTO counters TABLE owners;
INSERT INTO items SELECT id, code, n, 1 + id / 2 FROM owners;
INSERT INTO parts TABLE items;
INSERT INTO notes TABLE items;
INSERT INTO badges TABLE items;
INSERT INTO watched TABLE items;
INSERT INTO stamped TABLE items;
INSERT INTO split TABLE items;
INSERT INTO trees SELECT id, code, n, nullif(id / 2, 0) FROM owners;

CREATE FUNCTION count_it() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  IF TG_OP = 'DELETE' THEN
    UPDATE counters SET n = n - 1 WHERE id = OLD.ref;
  ELSIF NEW.n > 0 THEN
    UPDATE counters SET n = n + 1 WHERE id = NEW.ref;
  END IF;
  RETURN NULL;
END $$;
CREATE TRIGGER "Count" AFTER INSERT OR UPDATE OR DELETE ON watched FOR EACH ROW EXECUTE FUNCTION count_it();

CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.ref := coalesce(NEW.ref, 2); RETURN NEW; END';
CREATE TRIGGER fill BEFORE INSERT ON stamped FOR EACH ROW EXECUTE FUNCTION stamp();
CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
CREATE TRIGGER rarely BEFORE UPDATE OF n ON stamped FOR EACH ROW WHEN (NEW.n > 5) EXECUTE FUNCTION pass();

CREATE FUNCTION fetches(wanted int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  c CURSOR FOR SELECT id FROM parts WHERE id = wanted FOR SHARE;
  unused CURSOR FOR SELECT id FROM notes WHERE id = wanted FOR UPDATE;
  found_id int;
BEGIN
  OPEN c;
  FETCH c INTO found_id;
  INSERT INTO items VALUES (50, DEFAULT, 0, DEFAULT);
END $$;
CREATE FUNCTION opens(wanted int) RETURNS refcursor LANGUAGE plpgsql AS $$
DECLARE c refcursor;
BEGIN OPEN c FOR SELECT id FROM parts WHERE id = wanted FOR UPDATE; RETURN c; END $$;
CREATE FUNCTION loops(wanted int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE r record;
BEGIN FOR r IN SELECT id FROM items WHERE id = wanted FOR UPDATE LOOP UPDATE parts SET n = 0 WHERE ref = r.id; END LOOP; END $$;

-- Gives the strongest lock that another transaction has on each row that it has locked.
CREATE FUNCTION locked_rows() RETURNS TABLE (relation oid, id int, mode text) LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
DECLARE
  asked text[] := '{KEY SHARE, SHARE, NO KEY UPDATE, UPDATE}';
BEGIN
  FOR relation IN SELECT oid FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p') AND NOT relispartition LOOP
    FOR id IN EXECUTE format('SELECT id FROM %s', relation::regclass) LOOP
      FOR i IN 1..4 LOOP
        BEGIN
          EXECUTE format('SELECT FROM %s WHERE id = $1 FOR %s NOWAIT', relation::regclass, asked[i]) USING id;
        EXCEPTION WHEN lock_not_available THEN
          mode := 'FOR ' || asked[5 - i];
          RETURN NEXT;
          EXIT;
        END;
      END LOOP;
    END LOOP;
  END LOOP;
END $$;
