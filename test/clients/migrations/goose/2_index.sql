-- +goose NO TRANSACTION
-- +goose Up
CREATE INDEX CONCURRENTLY seats_by_price ON seats (price_id);
