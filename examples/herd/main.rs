//! Sends real crowds at a slow page, without the guard and with it, and shows what the origin saw.
//!
//! ```sh
//! cargo run --release --example herd
//! ```

mod crowd;
mod report;
mod site;

use std::time::Duration;

use tokio::time::sleep;
use tower::BoxError;

use crate::report::Scene;
use crate::site::{BUILD_TIME, Defence, LIFETIME, Site};

const CROWD: usize = 2_000;
/// A crowd arrives evenly over this time.
const RUSH: Duration = Duration::from_secs(1);

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    println!("A page takes {BUILD_TIME:?} to build and is good for {LIFETIME:?}.");
    println!("Each crowd is {CROWD} requests in {RUSH:?}, over loopback.\n");
    let without = visit(Defence::PlainCache).await?;
    let with = visit(Defence::Guard).await?;
    report::print(&without, &with);
    Ok(())
}

/// Sends one crowd at a cold site, and another when its page has expired.
async fn visit(defence: Defence) -> Result<[Scene; 2], BoxError> {
    let site = Site::start(defence).await?;
    let cold = scene(&site, defence, "cold start").await?;
    // Past the lifetime, with all that jitter can add to it.
    sleep(LIFETIME.mul_f64(1.2)).await;
    let expired = scene(&site, defence, "at expiry").await?;
    Ok([cold, expired])
}

async fn scene(site: &Site, defence: Defence, name: &'static str) -> Result<Scene, BoxError> {
    let began = tokio::time::Instant::now();
    let latencies = crowd::send(site.address, CROWD, RUSH, &format!("{defence}, {name}")).await?;
    let builds = site.take_builds().into_iter().map(|started| started - began).collect();
    Ok(Scene { name, latencies, builds })
}
