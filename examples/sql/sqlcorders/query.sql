-- name: CreateOrder :one
INSERT INTO orders (item) VALUES (?) RETURNING *;

-- name: ListOrders :many
SELECT * FROM orders ORDER BY id;
