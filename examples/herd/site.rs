//! An axum app with one slow page.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use axum::Router;
use axum::extract::State;
use axum::routing::get;
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep};
use tower_stampede::StampedeGuardLayer;

pub const BUILD_TIME: Duration = Duration::from_millis(500);
pub const LIFETIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub enum Defence {
    /// The usual cache: look, and on a miss build and store.
    PlainCache,
    Guard,
}

pub struct Site {
    pub address: SocketAddr,
    origin: Arc<Origin>,
}

#[derive(Default)]
struct Origin {
    builds: Mutex<Vec<Instant>>,
    cached: Mutex<Option<(Instant, String)>>,
}

impl Site {
    pub async fn start(defence: Defence) -> io::Result<Self> {
        let app = match defence {
            Defence::PlainCache => Router::new().route("/", get(cached_page)),
            Defence::Guard => Router::new()
                .route("/", get(page))
                .layer(StampedeGuardLayer::http().ttl(LIFETIME).build()),
        };
        let origin = Arc::<Origin>::default();
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
        tokio::spawn(axum::serve(listener, app.with_state(origin.clone())).into_future());
        Ok(Self { address, origin })
    }

    /// When each build of the page began, since this was last asked.
    pub fn take_builds(&self) -> Vec<Instant> {
        std::mem::take(&mut self.origin.builds.lock().unwrap())
    }
}

async fn page(State(origin): State<Arc<Origin>>) -> String {
    origin.builds.lock().unwrap().push(Instant::now());
    sleep(BUILD_TIME).await;
    "<h1>Today's offers</h1>".to_owned()
}

async fn cached_page(State(origin): State<Arc<Origin>>) -> String {
    let cached = origin.cached.lock().unwrap().clone();
    if let Some((_, html)) = cached.filter(|(stored, _)| stored.elapsed() < LIFETIME) {
        return html;
    }
    let html = page(State(origin.clone())).await;
    *origin.cached.lock().unwrap() = Some((Instant::now(), html.clone()));
    html
}

impl fmt::Display for Defence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::PlainCache => "without the guard",
            Self::Guard => "with the guard",
        })
    }
}
