//! Beside tower-http's layers, over real HTTP/1.1 and HTTP/2 sockets, and around a client.

use std::net::SocketAddr;

use axum::Router;
use axum::body::Body;
use axum::extract::WebSocketUpgrade;
use axum::routing::get;
use futures_util::future::join_all;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_http::catch_panic::CatchPanicLayer;
use tower_http::compression::CompressionLayer;
use tower_http::cors::CorsLayer;
use tower_http::request_id::{MakeRequestUuid, PropagateRequestIdLayer, SetRequestIdLayer};
use tower_http::trace::TraceLayer;

use crate::site::*;

fn client(http2: bool) -> Client<HttpConnector, Body> {
    Client::builder(TokioExecutor::new()).http2_only(http2).build_http()
}

struct Setting {
    is_outside: bool,
    client: Client<HttpConnector, Body>,
    address: SocketAddr,
    counter: Counter,
}

impl Setting {
    async fn send(&self, path: &str, headers: Headers<'_>) -> Got {
        let url = format!("http://{}{path}", self.address);
        Got::read(self.client.request(request(&url, headers)).await.unwrap()).await
    }
}

/// An app with `company` on each side of the guard, under each version of HTTP.
async fn settings(company: impl Fn(Router) -> Router) -> Vec<Setting> {
    let mut settings = Vec::new();
    for (is_outside, http2) in [(true, false), (true, true), (false, false), (false, true)] {
        let counter = Counter::default();
        let calls = counter.clone();
        let page = async move |uri: http::Uri| {
            calls.next();
            sleep(WORK).await;
            assert_ne!(uri.path(), "/panic", "a scripted panic");
            "tea ".repeat(1000)
        };
        let (app, guard) = (Router::new().fallback(page), usual().build());
        let app = if is_outside { company(app.layer(guard)) } else { company(app).layer(guard) };
        settings.push(Setting {
            is_outside,
            client: client(http2),
            address: serve(app).await,
            counter,
        });
    }
    settings
}

#[tokio::test]
async fn with_compression_each_client_gets_its_coding() {
    for setting in settings(|app| app.layer(CompressionLayer::new())).await {
        let ask = async |coding| (coding, setting.send("/", &[("accept-encoding", coding)]).await);
        for _ in 0..2 {
            for (coding, got) in
                join_all(["gzip", "br", "identity"].repeat(5).into_iter().map(ask)).await
            {
                assert_eq!(got.header("content-encoding"), coding.replace("identity", ""));
                assert_eq!(got.body == "tea ".repeat(1000), coding == "identity");
                assert_ne!(got.body, "broken");
            }
        }
        assert_eq!(setting.counter.count(), if setting.is_outside { 1 } else { 3 });
    }
}

#[tokio::test]
async fn with_cors_each_origin_gets_its_own_permission() {
    for setting in settings(|app| app.layer(CorsLayer::very_permissive())).await {
        for origin in ["http://a", "http://b"].repeat(2) {
            assert_eq!(
                setting
                    .send("/", &[("origin", origin)])
                    .await
                    .header("access-control-allow-origin"),
                origin
            );
        }
        assert_eq!(setting.counter.count(), 2);
    }
}

#[tokio::test]
async fn with_request_ids_and_tracing_no_id_is_repeated() {
    let company = || {
        ServiceBuilder::new()
            .layer(SetRequestIdLayer::x_request_id(MakeRequestUuid))
            .layer(TraceLayer::new_for_http())
            .layer(PropagateRequestIdLayer::x_request_id())
    };
    for setting in settings(|app| app.layer(company())).await {
        let got = join_all((0..10).map(|_| setting.send("/", &[]))).await;
        let ids: Vec<_> = got.iter().filter_map(|got| got.headers.get("x-request-id")).collect();
        let distinct = ids.iter().collect::<std::collections::HashSet<_>>().len();
        let expected = if setting.is_outside { 10 } else { 1 };
        assert_eq!((ids.len(), distinct, setting.counter.count()), (expected, expected, 1));
    }
}

#[tokio::test]
async fn with_catch_panic_every_client_gets_an_answer() {
    for setting in settings(|app| app.layer(CatchPanicLayer::new())).await {
        let got = join_all((0..10).map(|_| setting.send("/panic", &[]))).await;
        assert!(got.iter().all(|got| matches!(got.status, 500 | 502)), "{got:?}");
        assert_eq!(setting.send("/", &[]).await.status, 200);
    }
}

#[tokio::test]
async fn trailers_cross_a_socket_from_the_store() {
    let page = async || {
        let trailers = response(200, &[("x-sum", "7")], ()).headers().clone();
        let body = Body::from_stream(Body::from("tea").into_data_stream())
            .with_trailers(async { Some(Ok(trailers)) });
        ([("trailer", "x-sum")], Body::new(body))
    };
    for http2 in [false, true] {
        let url = format!(
            "http://{}/",
            serve(Router::new().route("/", get(page)).layer(usual().build())).await
        );
        for status in ["fwd=miss; stored", "hit"] {
            let got = Got::read(
                client(http2).request(request(&url, &[("te", "trailers")])).await.unwrap(),
            )
            .await;
            assert_eq!((got.cache_status().as_str(), got.body.as_str()), (status, "tea"));
            assert_eq!(got.trailers.unwrap()["x-sum"], "7");
        }
    }
}

#[tokio::test]
async fn the_guard_wraps_hypers_client() {
    for http2 in [false, true] {
        let counter = Counter::default();
        let calls = counter.clone();
        let page = async move || ([("cache-control", "max-age=60")], format!("v{}", calls.next()));
        let url = format!(
            "http://{}/",
            serve(Router::new().route("/", get(page.clone()).post(page))).await
        );
        let guarded = strict().build().layer(client(http2));
        let send = async |line: String| {
            Got::read(guarded.clone().oneshot(request(&line, &[])).await.unwrap()).await.body
        };
        assert_eq!(join_all((0..50).map(|_| send(url.clone()))).await, ["v1"; 50]);
        send(format!("POST {url}")).await;
        assert_eq!(send(url).await, "v3");
    }
}

#[tokio::test]
async fn a_websocket_works_beside_a_stored_page_at_its_url() {
    let page_or_echo = async |upgrade: Result<WebSocketUpgrade, _>| match upgrade {
        Ok(upgrade) => upgrade.on_upgrade(async |mut socket| {
            let message = socket.recv().await.unwrap().unwrap();
            socket.send(message).await.unwrap();
        }),
        Err::<_, axum::extract::ws::rejection::WebSocketUpgradeRejection>(_) => {
            response(200, &[], "page")
        }
    };
    let address =
        serve(Router::new().route("/", get(page_or_echo)).layer(usual().trust_vary().build()))
            .await;
    assert_eq!(
        Got::read(client(false).get(format!("http://{address}/").parse().unwrap()).await.unwrap())
            .await
            .body,
        "page"
    );

    let handshake = [
        ("connection", "upgrade"),
        ("upgrade", "websocket"),
        ("sec-websocket-version", "13"),
        ("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA=="),
    ];
    let switched =
        client(false).request(request(&format!("http://{address}/"), &handshake)).await.unwrap();
    assert_eq!(switched.status(), 101);
    let mut socket = hyper_util::rt::TokioIo::new(hyper::upgrade::on(switched).await.unwrap());
    // A text frame, with a mask of zeros.
    socket.write_all(b"\x81\x82\0\0\0\0hi").await.unwrap();
    let mut echo = [0; 4];
    socket.read_exact(&mut echo).await.unwrap();
    assert_eq!(&echo, b"\x81\x02hi");
}
