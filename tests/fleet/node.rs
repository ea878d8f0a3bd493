//! One process of a fleet: a guarded proxy to the test's origin.

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::routing::get;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tower_stampede::{RedisTier, StampedeGuardLayer};

use crate::rig::ms;

/// Holds the Redis URL, the origin's address, and the lease time and timeout in milliseconds.
pub const SETTING: &str = "STAMPEDE_TEST_NODE";
pub const SHARDS: &str = "STAMPEDE_TEST_SHARDS";
pub const VERSION: &str = "STAMPEDE_TEST_VERSION";

#[tokio::main(flavor = "current_thread")]
pub async fn serve(setting: &str) {
    let [url, origin, lease, timeout] = setting.split(' ').collect::<Vec<_>>()[..] else {
        panic!("a bad setting")
    };
    let tier = RedisTier::new(url, "test")
        .unwrap()
        .shards(std::env::var(SHARDS).map_or(1, |it| it.parse().unwrap()))
        .lease_time(ms(lease.parse().unwrap()))
        .timeout(ms(timeout.parse().unwrap()));
    let guard = StampedeGuardLayer::http()
        .jitter(0.0)
        .early_refresh(0.0)
        .capacity(8 << 20)
        .version(std::env::var(VERSION).unwrap_or_default())
        .shared_tier(tier)
        .build();

    let (client, origin) = (
        Client::builder(TokioExecutor::new()).pool_max_idle_per_host(8).build_http(),
        origin.to_owned(),
    );
    let forward = async move |request: Request| {
        let (mut head, _) = request.into_parts();
        head.uri = format!("http://{origin}{}", head.uri.path()).parse().unwrap();
        head.version = http::Version::HTTP_11;
        client
            .request(Request::from_parts(head, Body::empty()))
            .await
            .map_err(|_| http::StatusCode::BAD_GATEWAY)
    };
    let (purger, watcher) = (guard.clone(), guard.clone());
    // `?path=/a`, `?soft=/a`, `?prefix=/a`, `?tag=a` or `?all=`.
    let purge = async move |uri: http::Uri| {
        let invalidation = match uri.query().unwrap().split_once('=').unwrap() {
            ("path", path) => purger.invalidate_path(path),
            ("soft", path) => purger.invalidate_path(path).soft(),
            ("prefix", prefix) => purger.invalidate_prefix(prefix),
            ("tag", tag) => purger.invalidate_tag(tag),
            _ => purger.clear(),
        };
        invalidation
            .await
            .map_or_else(|error| format!("local only: {}", error.is_local_only()), |()| "ok".into())
    };
    let app = Router::new()
        .fallback(forward)
        .layer(guard)
        .route("/_purge", get(purge))
        .route("/_load", get(load))
        .route("/_linked", get(async move || format!("{:?}", watcher.stats().is_shared_tier_up)));

    // As a load balancer would: the node's own address is no part of the request.
    let app = tower::ServiceExt::map_request(app, |mut request: Request<hyper::body::Incoming>| {
        *request.uri_mut() = request.uri().path_and_query().unwrap().clone().into();
        request
    });

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    println!("{}", listener.local_addr().unwrap());
    // It ends with the test, however that ends.
    std::thread::spawn(|| std::process::exit(std::io::stdin().lines().count() as i32));
    while let Ok((stream, _)) = listener.accept().await {
        stream.set_nodelay(true).unwrap();
        let mut server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        let service = TowerToHyperService::new(app.clone());
        tokio::spawn(
            server.max_concurrent_streams(None).serve_connection(TokioIo::new(stream), service),
        );
    }
}

/// The process's tasks, open files and resident KiB.
async fn load() -> String {
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let files = std::fs::read_dir("/dev/fd").unwrap().count();
    let id = std::process::id().to_string();
    let resident =
        std::process::Command::new("ps").args(["-o", "rss=", "-p", &id]).output().unwrap();
    format!("{tasks} {files} {}", str::from_utf8(&resident.stdout).unwrap().trim())
}
