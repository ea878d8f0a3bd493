//! A crowd for one large response that nobody has cached, through a proxy, beside nginx and Varnish.
//!
//! The proxy has core 0. The origin and the readers share core 1.

use std::convert::Infallible;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use bytes::Bytes;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower_stampede::StampedeGuardLayer;

use crate::harness::median;
use crate::servers::{self, Server, on_core};

const READERS: usize = 100;
const LENGTH: usize = 100 << 20;
const CHUNK: usize = 64 << 10;
const ROUNDS: usize = 5;
/// The time that the origin takes before its head, in which the crowd gathers.
const DELAY: Duration = Duration::from_millis(200);

/// It answers once, so a proxy that calls twice fails the run.
#[tokio::main(flavor = "current_thread")]
pub async fn origin(port: u16) {
    static HAS_ANSWERED: AtomicBool = AtomicBool::new(false);
    let export = async |request: Request| {
        assert!(!HAS_ANSWERED.swap(true, Relaxed));
        tokio::time::sleep(DELAY).await;
        let chunks =
            std::iter::repeat_n(Ok::<_, Infallible>(Bytes::from(vec![7; CHUNK])), LENGTH / CHUNK);
        let mut response = http::Response::builder().header("cache-control", "max-age=600");
        if request.uri() == "/sized" {
            response = response.header("content-length", LENGTH);
        }
        response.body(Body::from_stream(futures_util::stream::iter(chunks))).unwrap()
    };
    servers::listen(port, Router::new().fallback(export)).await;
}

#[tokio::main(flavor = "current_thread")]
pub async fn proxy(port: u16, origin: u16) {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let forward = async move |mut request: Request| {
        *request.uri_mut() = format!("http://127.0.0.1:{origin}{}", request.uri()).parse().unwrap();
        client.request(request).await.unwrap()
    };
    let app = Router::new().fallback(forward).layer(StampedeGuardLayer::http().build());
    servers::listen(port, app).await;
}

/// Prints the seconds, after the origin's delay, until the last reader had its first byte and its last.
#[tokio::main(flavor = "current_thread")]
pub async fn read(port: u16, path: &str) {
    let began = Instant::now();
    let reader = |_| {
        let request = format!("GET {path} HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n");
        tokio::spawn(async move {
            let mut socket = tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            socket.write_all(request.as_bytes()).await.unwrap();
            let mut buffer = vec![0; 4 * CHUNK];
            let (mut length, first) = (socket.read(&mut buffer).await.unwrap(), began.elapsed());
            while let count @ 1.. = socket.read(&mut buffer).await.unwrap() {
                length += count;
            }
            assert!((LENGTH..LENGTH + LENGTH / 100).contains(&length), "{length} bytes");
            first
        })
    };
    let firsts = futures_util::future::try_join_all((0..READERS).map(reader)).await.unwrap();
    let [first, last] = [firsts.into_iter().max().unwrap(), began.elapsed()].map(|it| it - DELAY);
    println!("{} {}", first.as_secs_f64(), last.as_secs_f64());
}

/// GiB a second to all readers, the ms to the last reader's first byte, and the MiB of process and files.
fn measure(start: fn(u16) -> Server, path: &str) -> (&'static str, [f64; 4]) {
    let origin = Server::own("the origin", 1, &["--serve-stream"]);
    let proxy = start(origin.port);
    let mut readers = on_core(1, std::env::current_exe().unwrap());
    let output = readers.args(["--read", &proxy.port.to_string(), path]).output().unwrap();
    assert!(output.status.success(), "{}: {}", proxy.name, String::from_utf8_lossy(&output.stderr));
    let report = String::from_utf8(output.stdout).unwrap();
    let times: Vec<f64> = report.split_whitespace().map(|it| it.parse().unwrap()).collect();
    let [process, files] =
        [proxy.peak_memory(), proxy.cached_bytes()].map(|it| it as f64 / f64::from(1 << 20));
    (
        proxy.name,
        [(READERS * LENGTH) as f64 / f64::from(1 << 30) / times[1], times[0] * 1e3, process, files],
    )
}

pub fn race() {
    let ours = |origin: u16| Server::own("tower-stampede", 0, &["--proxy", &origin.to_string()]);
    let proxies: [fn(u16) -> Server; 3] = [ours, Server::nginx, Server::varnish];
    for path in ["/chunked", "/sized"] {
        let rounds: Vec<_> =
            (0..ROUNDS).map(|_| proxies.map(|start| measure(start, path))).collect();
        println!("\nOne large stream, {path}: GiB/s, ms to the first byte, peak MiB, MiB of files");
        for (index, (name, _)) in rounds[0].iter().enumerate() {
            let [rate, first, process, files] =
                [0, 1, 2, 3].map(|at| median(rounds.iter().map(|it| it[index].1[at]).collect()));
            println!("  {name:<22}{rate:>9.2}{first:>9.0}{process:>9.1}{files:>9.0}");
        }
    }
}
