//! A reqwest client against an API that allows 20 requests a second.
//!
//! ```sh
//! cargo run --example client --features reqwest
//! ```

use std::error::Error;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use reqwest_middleware::ClientWithMiddleware;
use tokio::task::JoinSet;
use tower_stampede::{OriginBudget, StampedeGuardLayer};

const ALLOWED_PER_SECOND: usize = 20;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let client = reqwest::Client::builder().no_proxy().build()?;
    let bare = crowd(client.clone().into()).await?;
    println!("without the guard, {bare} of 300 callers are served");

    // A little under the API's limit, since requests do not arrive as evenly as they leave.
    let quota = OriginBudget::builder().per_second(15).build();
    let guarded = StampedeGuardLayer::http_client().budget(quota).build().reqwest(client);
    let served = crowd(guarded).await?;
    println!("with the guard, {served} of 300 are");
    assert!(bare < 300 && served == 300);
    Ok(())
}

/// Starts the API, has 300 callers ask it for 30 cities at once, and counts those that it serves.
async fn crowd(client: ClientWithMiddleware) -> std::io::Result<usize> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let api = axum::Router::new().route("/weather/{city}", axum::routing::get(weather));
    tokio::spawn(axum::serve(listener, api.with_state(Arc::default())).into_future());

    let ask =
        |city| client.get(format!("http://{address}/weather/{city}")).bearer_auth("key").send();
    let answers = JoinSet::from_iter((0..300).map(|caller| ask(caller % 30))).join_all().await;
    Ok(answers.iter().flatten().filter(|it| it.status().is_success()).count())
}

async fn weather(
    Path(city): Path<u32>,
    State(recent): State<Arc<Mutex<Vec<Instant>>>>,
) -> Response {
    let mut recent = recent.lock().unwrap();
    recent.retain(|at| at.elapsed() < Duration::from_secs(1));
    if recent.len() == ALLOWED_PER_SECOND {
        return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response();
    }
    recent.push(Instant::now());
    ([("cache-control", "private, max-age=60")], format!("sunny in city {city}")).into_response()
}

#[test]
fn it_runs() {
    main().unwrap();
}
