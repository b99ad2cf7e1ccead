CREATE TABLE parent (id int PRIMARY KEY, code int UNIQUE, n int, label text);
CREATE TABLE child (id int PRIMARY KEY, parent int CONSTRAINT to_parent REFERENCES parent, n int CONSTRAINT positive CHECK (n > 0), other int);
ALTER TABLE child ADD CONSTRAINT unchecked FOREIGN KEY (other) REFERENCES parent (code) NOT VALID;
CREATE TABLE lone (id int NOT NULL, n int, label text, twice int GENERATED ALWAYS AS (id * 2) STORED, serial int GENERATED ALWAYS AS IDENTITY);
CREATE UNIQUE INDEX lone_id ON lone (id);
CREATE UNLOGGED TABLE scratch (parent int REFERENCES parent);

-- A partitioned table with a foreign key from it, one to it, a default partition and a second level.
CREATE TABLE events (day int PRIMARY KEY, parent int REFERENCES parent, n int) PARTITION BY RANGE (day);
CREATE TABLE events_1 PARTITION OF events FOR VALUES FROM (0) TO (10);
CREATE TABLE events_2 PARTITION OF events FOR VALUES FROM (10) TO (20) PARTITION BY RANGE (day);
CREATE TABLE events_2a PARTITION OF events_2 FOR VALUES FROM (10) TO (15);
CREATE TABLE events_rest PARTITION OF events DEFAULT;
CREATE TABLE remarks (event int REFERENCES events);
CREATE TABLE loose (day int NOT NULL, parent int, n int);
CREATE TABLE logs (day int, n int) PARTITION BY LIST (day);
CREATE TABLE logs_1 PARTITION OF logs FOR VALUES IN (1);
CREATE TABLE logs_rest PARTITION OF logs DEFAULT;
CREATE INDEX logs_n ON ONLY logs (n);
CREATE INDEX logs_1_n ON logs_1 (n);

CREATE TABLE base (id int);
CREATE TABLE heir () INHERITS (base);
CREATE TABLE stranger (id int);
CREATE TYPE pair AS (id int);
CREATE TABLE typed OF pair;
CREATE TYPE mood AS ENUM ('good');
CREATE DOMAIN amount AS int;
CREATE TABLE priced (price amount);

CREATE TABLE shown (id int, n int);
CREATE VIEW summary AS SELECT s.id, count(*) FROM shown s JOIN stranger USING (id) GROUP BY 1;
CREATE MATERIALIZED VIEW totals AS SELECT * FROM summary;
CREATE UNIQUE INDEX ON totals (id);
CREATE SEQUENCE counter;
CREATE STATISTICS together ON id, n FROM shown;
CREATE PUBLICATION feed;
CREATE FOREIGN DATA WRAPPER nowhere;
CREATE SERVER far FOREIGN DATA WRAPPER nowhere;
CREATE FOREIGN TABLE distant (id int) SERVER far;
CREATE SCHEMA elsewhere;

CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
CREATE TRIGGER nothing AFTER UPDATE ON lone FOR EACH ROW EXECUTE FUNCTION nothing();
CREATE RULE quiet AS ON DELETE TO priced DO INSTEAD NOTHING;
CREATE POLICY anyone ON lone USING (true);
