//! Watches the shop, and prods it: crowds, flushes, a broken database, no guard.

mod crowd;

use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use serde_json::{Value, json};
use tokio::time::Instant;
use tower::ServiceExt;
use tower_stampede::CacheStatus;

use self::crowd::Crowd;
use crate::pages::{self, Shop};

const TICK: Duration = Duration::from_millis(500);
const HISTORY: usize = 60;

struct Dashboard {
    shop: Shop,
    guarded: Router,
    unguarded: Router,
    is_guarded: AtomicBool,
    is_broken: tokio::sync::Mutex<bool>,
    crowd: Crowd,
    tick: Mutex<Tick>,
    history: Mutex<Vec<Value>>,
}

/// What has happened since the last sample.
#[derive(Default)]
struct Tick {
    arrived: u64,
    spared: u64,
    errors: u64,
    latencies: Vec<Duration>,
}

/// Serves the dashboard, and all else from the shop.
pub fn around(guarded: Router, shop: Shop, address: SocketAddr) -> Router {
    let dashboard = Arc::new(Dashboard {
        unguarded: pages::routes(shop.clone()),
        shop,
        guarded,
        is_guarded: AtomicBool::new(true),
        is_broken: false.into(),
        crowd: Crowd::start(address),
        tick: Mutex::default(),
        history: Mutex::default(),
    });
    tokio::spawn(sample(dashboard.clone()));
    Router::new()
        .route("/dashboard", get(async || Html(include_str!("page.html"))))
        .route(
            "/dashboard/page.js",
            get(async || ([("content-type", "text/javascript")], include_str!("page.js"))),
        )
        .route("/dashboard/state", get(state))
        .route("/dashboard/{action}", post(act))
        .fallback(pass_to_shop)
        .with_state(dashboard)
}

async fn pass_to_shop(State(dashboard): State<Arc<Dashboard>>, request: Request) -> Response {
    /// Records a request when it ends, even if its visitor gave up.
    struct Visit<'a>(&'a Mutex<Tick>, Instant, bool);

    impl Drop for Visit<'_> {
        fn drop(&mut self) {
            let mut tick = self.0.lock().unwrap();
            tick.latencies.push(self.1.elapsed());
            tick.errors += u64::from(!self.2);
        }
    }

    dashboard.tick.lock().unwrap().arrived += 1;
    let mut visit = Visit(&dashboard.tick, Instant::now(), false);
    let app =
        if dashboard.is_guarded.load(Relaxed) { &dashboard.guarded } else { &dashboard.unguarded };
    let response = app.clone().oneshot(request).await.into_response();
    visit.2 = !response.status().is_server_error();
    let is_spared = matches!(
        CacheStatus::of(&response),
        Some(
            CacheStatus::Hit
                | CacheStatus::Stale
                | CacheStatus::StaleOnError
                | CacheStatus::Collapsed
        )
    );
    dashboard.tick.lock().unwrap().spared += u64::from(is_spared && visit.2);
    response
}

async fn sample(dashboard: Arc<Dashboard>) {
    let (mut queries, mut last) = (dashboard.shop.database.queries(), Instant::now());
    loop {
        tokio::time::sleep(TICK).await;
        let mut tick = std::mem::take(&mut *dashboard.tick.lock().unwrap());
        let seconds = std::mem::replace(&mut last, Instant::now()).elapsed().as_secs_f64();
        let before = std::mem::replace(&mut queries, dashboard.shop.database.queries());
        tick.latencies.sort();
        let ended = tick.latencies.len();
        let percentile = |percent| {
            tick.latencies
                .get(ended * percent / 100)
                .map(|time: &Duration| time.as_secs_f64() * 1e3)
        };
        let share = |count| (ended > 0).then(|| 100.0 * count as f64 / ended as f64);
        let mut history = dashboard.history.lock().unwrap();
        history.push(json!({
            "requests": tick.arrived as f64 / seconds,
            "queries": (queries - before) as f64 / seconds,
            "p50": percentile(50),
            "p99": percentile(99),
            "hits": share(tick.spared),
            "errors": share(tick.errors),
            "guarded": dashboard.is_guarded.load(Relaxed),
        }));
        if history.len() > HISTORY {
            history.remove(0);
        }
    }
}

async fn state(State(dashboard): State<Arc<Dashboard>>) -> Json<Value> {
    let (stats, is_broken) = (dashboard.shop.guard.stats(), *dashboard.is_broken.lock().await);
    Json(json!({
        "history": *dashboard.history.lock().unwrap(),
        "length": HISTORY,
        "switches": { "guard": !dashboard.is_guarded.load(Relaxed), "break": is_broken, "crowd": dashboard.crowd.is_rushing() },
        "totals": {
            "saved": stats.origin_calls_saved(),
            "herd": stats.largest_herd,
            "entries": stats.entries,
            "shed": stats.shed,
            "circuit": stats.circuit.map(|state| format!("{state:?}").to_lowercase()),
        },
    }))
}

async fn act(State(dashboard): State<Arc<Dashboard>>, Path(action): Path<String>) -> StatusCode {
    let is_done = match action.as_str() {
        "crowd" => {
            dashboard.crowd.rush();
            true
        }
        "flush" => dashboard.shop.guard.clear().await.is_ok(),
        "guard" => {
            dashboard.is_guarded.fetch_not(Relaxed);
            true
        }
        "break" => {
            let mut is_broken = dashboard.is_broken.lock().await;
            let [from, to] = if *is_broken { ["lost", "products"] } else { ["products", "lost"] };
            let rename = format!("ALTER TABLE {from} RENAME TO {to}");
            let is_done = dashboard
                .shop
                .database
                .run(move |connection| connection.execute_batch(&rename))
                .await
                .is_ok();
            *is_broken ^= is_done;
            is_done
        }
        _ => return StatusCode::NOT_FOUND,
    };
    if is_done { StatusCode::NO_CONTENT } else { StatusCode::INTERNAL_SERVER_ERROR }
}
