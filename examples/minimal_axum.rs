//! The guard on an axum router.
//!
//! ```sh
//! cargo run --example minimal_axum
//! curl -i 127.0.0.1:3000/featured          # slow, then instant: see Cache-Status
//! curl -X POST 127.0.0.1:3000/featured     # a write invalidates its URL
//! ```

use std::time::Duration;

use axum::Router;
use axum::routing::get;
use tower_stampede::StampedeGuardLayer;

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let guard = StampedeGuardLayer::http().ttl(Duration::from_secs(60)).build();
    let app = Router::new()
        .route("/featured", get(featured).post(async || "changed\n"))
        .layer(guard)
        // Routes added after the layer are never cached.
        .route("/healthz", get(async || "ok\n"));

    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    println!("serving http://{}/featured", listener.local_addr()?);
    axum::serve(listener, app).await
}

async fn featured() -> &'static str {
    println!("building the page");
    tokio::time::sleep(Duration::from_millis(500)).await;
    "today's offers\n"
}
