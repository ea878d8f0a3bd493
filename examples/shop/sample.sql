CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT NOT NULL, cents INTEGER NOT NULL);
CREATE TABLE orders (product INTEGER NOT NULL, quantity INTEGER NOT NULL);
CREATE TABLE carts (visitor TEXT NOT NULL, product INTEGER NOT NULL);

WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 1000)
INSERT INTO products
SELECT n, ('["Assam", "Sencha", "Oolong", "Rooibos", "Chai & Spice"]' ->> (n % 5)) || ' no. ' || n, 300 + n * 37 % 900
FROM numbers;

-- Low numbers sell best.
WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 300000)
INSERT INTO orders SELECT 1 + n * 7919 % (1 + n % 1000), 1 + n % 3 FROM numbers;

CREATE INDEX orders_by_product ON orders (product, quantity);
CREATE INDEX carts_by_visitor ON carts (visitor);
