//! An embedded SQLite database behind a small pool.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rusqlite::{Connection, OptionalExtension, Result, Row};
use tokio::sync::Semaphore;

pub const CONNECTIONS: usize = 2;
pub const PRODUCTS: u32 = 1000;

pub struct Product {
    pub id: u32,
    pub name: String,
    pub cents: u32,
    pub sold: u32,
}

#[derive(Clone)]
pub struct Database(Arc<Pool>);

struct Pool {
    idle: Mutex<Vec<Connection>>,
    available: Arc<Semaphore>,
    queries: AtomicU64,
}

impl Database {
    pub fn with_sample_data() -> Result<Self> {
        // In memory, and the same database for each connection.
        let open = |_| Connection::open("file:/shop?vfs=memdb");
        let connections = (0..CONNECTIONS).map(open).collect::<Result<Vec<_>>>()?;
        connections[0].execute_batch(include_str!("sample.sql"))?;
        let available = Arc::new(Semaphore::new(CONNECTIONS));
        Ok(Self(Arc::new(Pool {
            idle: Mutex::new(connections),
            available,
            queries: AtomicU64::new(0),
        })))
    }

    /// The best sellers: a join over every order.
    pub async fn featured(&self) -> Result<Vec<Product>> {
        let sql = "SELECT products.id, name, cents, sum(quantity) AS sold
                   FROM orders JOIN products ON products.id = orders.product
                   GROUP BY name ORDER BY sold DESC LIMIT 8";
        self.run(|connection| connection.prepare_cached(sql)?.query_map([], product)?.collect())
            .await
    }

    pub async fn product(&self, id: u32) -> Result<Option<Product>> {
        let sql = "SELECT id, name, cents, (SELECT ifnull(sum(quantity), 0) FROM orders WHERE product = ?1)
                   FROM products WHERE id = ?1";
        self.run(move |connection| connection.query_row(sql, [id], product).optional()).await
    }

    /// Returns whether there is such a product.
    pub async fn set_price(&self, id: u32, cents: u32) -> Result<bool> {
        let sql = "UPDATE products SET cents = ?2 WHERE id = ?1";
        self.run(move |connection| Ok(connection.execute(sql, [id, cents])? > 0)).await
    }

    /// Its `sold` is the number in the cart.
    pub async fn cart(&self, visitor: String) -> Result<Vec<Product>> {
        let sql = "SELECT id, name, cents, count(*) FROM carts JOIN products ON id = product
                   WHERE visitor = ?1 GROUP BY id";
        self.run(|connection| {
            connection.prepare_cached(sql)?.query_map([visitor], product)?.collect()
        })
        .await
    }

    /// Returns whether there is such a product.
    pub async fn add_to_cart(&self, visitor: String, id: u32) -> Result<bool> {
        let sql = "INSERT INTO carts SELECT ?1, id FROM products WHERE id = ?2";
        self.run(move |connection| Ok(connection.execute(sql, (visitor, id))? > 0)).await
    }

    pub fn queries(&self) -> u64 {
        self.0.queries.load(Relaxed)
    }

    pub async fn run<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let pool = self.0.clone();
        pool.queries.fetch_add(1, Relaxed);
        let permit = pool.available.clone().acquire_owned().await;
        let work = move || {
            let connection =
                pool.idle.lock().unwrap().pop().expect("a permit stands for a connection");
            let result = query(&connection);
            pool.idle.lock().unwrap().push(connection);
            drop(permit);
            result
        };
        tokio::task::spawn_blocking(work).await.expect("a query does not panic")
    }
}

fn product(row: &Row) -> Result<Product> {
    Ok(Product { id: row.get(0)?, name: row.get(1)?, cents: row.get(2)?, sold: row.get(3)? })
}
