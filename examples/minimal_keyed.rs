//! The guard around a database client.
//!
//! ```sh
//! cargo run --example minimal_keyed
//! ```

use std::time::Duration;

use tokio::task::JoinSet;
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_stampede::StampedeGuardLayer;

struct Query {
    id: u32,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let guard = StampedeGuardLayer::keyed(|query: &Query| Some(query.id))
        .ttl(Duration::from_secs(60))
        .build();
    let products = ServiceBuilder::new().layer(guard.clone()).service_fn(look_up);

    let crowd: JoinSet<_> = (0..1000).map(|_| products.clone().oneshot(Query { id: 7 })).collect();
    for product in crowd.join_all().await {
        assert_eq!(product?, "product 7");
    }
    let stats = guard.stats();
    println!("{} requests, {} query", stats.requests(), stats.origin_calls);

    guard.invalidate(&7).await?;
    Ok(())
}

async fn look_up(query: Query) -> Result<String, BoxError> {
    tokio::time::sleep(Duration::from_millis(100)).await;
    Ok(format!("product {}", query.id))
}
