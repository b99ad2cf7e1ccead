BEGIN;
CREATE TABLE prices (id bigserial PRIMARY KEY, cents int);
ALTER TABLE seats ADD COLUMN price_id bigint REFERENCES prices;
CREATE INDEX seats_by_price ON seats (price_id);
COMMIT;
