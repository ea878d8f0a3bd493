//! Visitors, over loopback: a rush when one is asked for, and a trickle for a while after.

use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Body;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

use crate::database::PRODUCTS;

const STEP: Duration = Duration::from_millis(10);
/// Visitors in each step of a rush. A trickle has one.
const RUSH: usize = 20;
const RUSH_TIME: Duration = Duration::from_secs(5);
const TRICKLE_TIME: Duration = Duration::from_secs(120);
const PATIENCE: Duration = Duration::from_secs(2);
/// Enough for the streams of a whole rush that gets no answer.
const CONNECTIONS: usize = 32;

/// When the last rush began.
pub struct Crowd(watch::Sender<Option<Instant>>);

impl Crowd {
    pub fn start(shop: SocketAddr) -> Self {
        let (sender, rushes) = watch::channel(None);
        tokio::spawn(send(shop, rushes));
        Self(sender)
    }

    pub fn rush(&self) {
        self.0.send_replace(Some(Instant::now()));
    }

    pub fn is_rushing(&self) -> bool {
        self.0.borrow().is_some_and(|began| began.elapsed() < RUSH_TIME)
    }
}

async fn send(shop: SocketAddr, mut rushes: watch::Receiver<Option<Instant>>) {
    let connect = |_| Client::builder(TokioExecutor::new()).http2_only(true).build_http::<Body>();
    let mut clients = (0..CONNECTIONS).map(connect).collect::<Vec<_>>().into_iter().cycle();
    let mut steps = interval(STEP);
    steps.set_missed_tick_behavior(MissedTickBehavior::Skip);
    while rushes.changed().await.is_ok() {
        loop {
            steps.tick().await;
            let Some(since) =
                rushes.borrow().map(|began| began.elapsed()).filter(|since| *since < TRICKLE_TIME)
            else {
                break;
            };
            for client in clients.by_ref().take(if since < RUSH_TIME { RUSH } else { 1 }) {
                let url = format!("http://{shop}{}", popular_path()).parse().expect("a valid URL");
                tokio::spawn(timeout(PATIENCE, async move {
                    client.get(url).await.ok()?.collect().await.ok()
                }));
            }
        }
    }
}

/// The front page for one in ten, and for the rest a product, most often a best seller.
fn popular_path() -> String {
    if rand::random_bool(0.1) {
        "/".to_owned()
    } else {
        format!("/products/{}", f64::from(PRODUCTS).powf(rand::random()) as u32)
    }
}
