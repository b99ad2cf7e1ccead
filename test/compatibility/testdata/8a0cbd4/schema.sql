CREATE TABLE users (id int PRIMARY KEY, n int, email text COLLATE "C" UNIQUE);
INSERT INTO users SELECT i, 0, 'u' || i FROM generate_series(1, 9) i;
CREATE TABLE orders (id int PRIMARY KEY, n int, user_id int REFERENCES users ON DELETE CASCADE);
INSERT INTO orders SELECT i, 0, i FROM generate_series(1, 9) i;
CREATE TABLE seats (id int PRIMARY KEY, n int);
CREATE TABLE counters (LIKE seats INCLUDING ALL);
CREATE TABLE posts (LIKE seats INCLUDING ALL);
CREATE TABLE gates (LIKE seats INCLUDING ALL);
CREATE TABLE parts (LIKE seats INCLUDING ALL);
CREATE SCHEMA north;
CREATE SCHEMA south;
CREATE TABLE north.bins (LIKE seats INCLUDING ALL);
CREATE TABLE north.claims (LIKE seats INCLUDING ALL);
CREATE TABLE south.bins (LIKE seats INCLUDING ALL);
CREATE TABLE south.claims (LIKE seats INCLUDING ALL);
DO $$ DECLARE name text; BEGIN
  FOREACH name IN ARRAY '{seats,counters,posts,gates,parts,north.bins,north.claims,south.bins,south.claims}'::text[] LOOP
    EXECUTE format('INSERT INTO %s SELECT generate_series(1, 9), 0', name);
  END LOOP;
END $$;
CREATE FUNCTION count_it() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN UPDATE counters SET n = n + 1 WHERE id = NEW.id; RETURN NEW; END $$;
CREATE TRIGGER count_it AFTER UPDATE ON posts FOR EACH ROW EXECUTE FUNCTION count_it();
