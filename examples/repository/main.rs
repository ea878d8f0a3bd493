//! A repository on SQLite, with a typed not-found, batches and a write.
//!
//! ```sh
//! cargo run --example repository
//! ```

use std::error::Error;
use std::time::Duration;

use sqlx::Error::RowNotFound;
use sqlx::{SqlitePool, query, query_as, query_scalar};
use tokio::task::JoinSet;
use tower_stampede::{Cache, CacheError};

#[derive(Clone)]
struct Users {
    db: SqlitePool,
    names: Cache<i64, String>,
}

impl Users {
    fn new(db: SqlitePool) -> Self {
        let names = Cache::builder().ttl(Duration::from_secs(60)).expect_error(|_| RowNotFound);
        Self { db, names: names.build() }
    }

    async fn name(&self, id: i64) -> Result<String, CacheError<sqlx::Error>> {
        let (db, query) = (self.db.clone(), query_scalar("SELECT name FROM users WHERE id = ?"));
        self.names.get_with(&id, async move || query.bind(id).fetch_one(&db).await).await
    }

    async fn rename(&self, id: i64, name: &str) -> Result<(), Box<dyn Error>> {
        query("UPDATE users SET name = ? WHERE id = ?")
            .bind(name)
            .bind(id)
            .execute(&self.db)
            .await?;
        Ok(self.names.invalidate(&id).await?)
    }
}

async fn names_of(db: SqlitePool, ids: Vec<i64>) -> sqlx::Result<Vec<(i64, String)>> {
    let sql = "SELECT id, name FROM users WHERE id IN (SELECT value FROM json_each(?))";
    query_as(sql).bind(format!("{ids:?}")).fetch_all(&db).await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let db = SqlitePool::connect("sqlite::memory:").await?;
    let rows = "WITH RECURSIVE n(id) AS (SELECT 1 UNION SELECT id + 1 FROM n WHERE id < 500) \
                SELECT id, 'user ' || id AS name FROM n";
    query(sqlx::AssertSqlSafe(format!("CREATE TABLE users AS {rows}"))).execute(&db).await?;
    let users = Users::new(db.clone());
    let report =
        |what: &str| println!("{what}: {} queries so far", users.names.stats().origin_calls);

    let ask = |users: Users| async move { users.name(7).await };
    for name in JoinSet::from_iter((0..1000).map(|_| ask(users.clone()))).join_all().await {
        assert_eq!(name?, "user 7");
    }
    report("1,000 callers for one user");

    let missing = users.name(999).await.unwrap_err();
    assert!(matches!(missing.load_error(), Some(RowNotFound)));
    report("a user who does not exist");

    users.rename(7, "Ann").await?;
    assert_eq!(users.name(7).await?, "Ann");
    report("a read after a write");

    let batched = users.names.batch_loader(move |ids| names_of(db.clone(), ids));
    assert_eq!(batched.get_many(1..=100).await?[&7], "Ann");
    report("a page of 100 users");

    for name in JoinSet::from_iter((101..=300).map(|id| batched.get(&id))).join_all().await {
        assert!(name?.is_some());
    }
    report("200 callers for 200 users");
    assert_eq!(users.names.stats().origin_calls, 5);
    Ok(())
}

#[test]
fn it_runs() {
    main().unwrap();
}
