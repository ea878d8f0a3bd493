//! Hits over loopback beside nginx and Varnish: the server on core 0, and wrk on core 1.

use std::process::Command;

use axum::Router;
use tower_stampede::StampedeGuardLayer;

use crate::harness::median;
use crate::peers::TTL;
use crate::servers::{self, Server};
use crate::workload::{Origin, Workload};

const ROUNDS: usize = 5;

#[tokio::main(flavor = "current_thread")]
pub async fn serve(port: u16, is_guarded: bool) {
    let app = Router::new().route("/", axum::routing::get(async || Origin(Workload::USUAL).await));
    let app = if is_guarded { app.layer(StampedeGuardLayer::http().ttl(TTL).build()) } else { app };
    servers::listen(port, app).await;
}

fn requests_per_second(server: &Server) -> f64 {
    let url = format!("http://127.0.0.1:{}/", server.port);
    let output = Command::new("taskset")
        .args(["-c", "1", "wrk", "-t1", "-c64", "-d2s", &url])
        .output()
        .unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(!report.contains("Non-2xx"), "{report}");
    let rate = report.lines().find_map(|line| line.strip_prefix("Requests/sec:"));
    rate.expect("wrk is missing").trim().parse().unwrap()
}

pub fn race() {
    let bare = Server::own("bare axum", 0, &["--serve"]);
    let (nginx, varnish) = (Server::nginx(bare.port), Server::varnish(bare.port));
    let servers = [bare, Server::own("tower-stampede", 0, &["--serve-guarded"]), nginx, varnish];

    let rounds: Vec<_> = (0..ROUNDS).map(|_| servers.each_ref().map(requests_per_second)).collect();
    let rate = |index: usize| median(rounds.iter().map(|round| round[index]).collect());
    println!("\nHits over loopback, in requests a second");
    for (index, server) in servers.iter().enumerate() {
        println!("  {:<22}{:>9.0}    {:>7.2}x", server.name, rate(index), rate(index) / rate(0));
    }
}
