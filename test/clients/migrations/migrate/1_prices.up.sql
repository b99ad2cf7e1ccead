CREATE TABLE prices (id bigserial PRIMARY KEY, cents int);
ALTER TABLE seats ADD COLUMN price_id bigint REFERENCES prices;
