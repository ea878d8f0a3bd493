//! The layer on real axum routers.

use axum::body::Body;
use axum::extract::OriginalUri;
use axum::routing::{MethodRouter, get};
use axum::{Router, extract::Request};
use tokio::time::sleep;
use tower::{Layer, ServiceExt};

use crate::site::*;

async fn send(app: &Router, line: &str) -> Got {
    Got::read(app.clone().oneshot(request(line, &[])).await.unwrap()).await
}

fn counting(counter: &Counter) -> MethodRouter {
    let counter = counter.clone();
    get(async move || {
        let call = counter.next();
        sleep(WORK).await;
        format!("v{call}")
    })
}

#[tokio::test(start_paused = true)]
async fn one_layer_in_nested_routers_has_no_collision() {
    for guard in
        [usual(), usual().replace_path_in_key(|request| Some(request.uri.path().to_owned()))]
    {
        let (guard, counter) = (guard.build(), Counter::default());
        let api = || Router::new().route("/users", counting(&counter)).layer(guard.clone());
        let app = Router::new().nest("/v1", api()).nest("/v2", api()).merge(api());
        let bodies = async || {
            [
                send(&app, "/v1/users").await.body,
                send(&app, "/v2/users").await.body,
                send(&app, "/users").await.body,
            ]
        };
        assert_eq!(bodies().await, ["v1", "v2", "v3"]);
        guard.invalidate_path("/v2/users").await.unwrap();
        assert_eq!(bodies().await, ["v1", "v4", "v3"]);
        guard.invalidate_path("/users").await.unwrap();
        assert_eq!(bodies().await, ["v1", "v4", "v5"]);
    }
}

#[tokio::test]
async fn many_connections_to_a_router_without_state_share_one_call() {
    let counter = Counter::default();
    let address = serve(Router::new().route("/", counting(&counter)).layer(usual().build())).await;
    let connect = async |_| {
        let stream = tokio::net::TcpStream::connect(address).await.unwrap();
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(hyper_util::rt::TokioIo::new(stream))
                .await
                .unwrap();
        tokio::spawn(connection);
        Got::read(sender.send_request(request("/", &[("host", "a")])).await.unwrap()).await.body
    };
    assert_eq!(futures_util::future::join_all((0..100).map(connect)).await, ["v1"; 100]);
    assert_eq!(counter.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_head_handler_does_not_answer_gets() {
    let route = counting(&Counter::default()).head(async || {
        sleep(WORK).await;
        [("content-length", "2")]
    });
    let app = Router::new().route("/", route).layer(usual().build());
    assert_eq!(send(&app, "HEAD /").await.header("content-length"), "2");
    assert_eq!(send(&app, "HEAD /").await.cache_status(), "hit");
    assert_eq!(send(&app, "/").await.body, "v1");

    let (_, first, second) =
        tokio::join!(biased; send(&app, "HEAD /?new"), send(&app, "/?new"), send(&app, "/?new"));
    assert_eq!([first.body, second.body], ["v2"; 2]);
}

#[tokio::test(start_paused = true)]
async fn head_through_a_get_handler_fills_the_store() {
    let app = Router::new().route("/", counting(&Counter::default())).layer(usual().build());
    let head = send(&app, "HEAD /").await;
    assert_eq!((head.body.as_str(), head.header("content-length").as_str()), ("", "2"));
    assert_eq!(send(&app, "/").await.body, "v1");
}

#[tokio::test(start_paused = true)]
async fn a_derived_layer_gives_a_route_other_lifetimes_over_one_store() {
    let guard = usual().build();
    let brief = guard.derive().ttl(secs(1)).build();
    let app = Router::new()
        .route("/usual", counting(&Counter::default()))
        .route("/under", counting(&Counter::default()).layer(brief.clone()))
        .layer(guard.clone())
        .route("/beside", counting(&Counter::default()).layer(brief));
    let bodies = async || {
        [
            send(&app, "/usual").await.body,
            send(&app, "/under").await.body,
            send(&app, "/beside").await.body,
        ]
    };
    assert_eq!(bodies().await, ["v1"; 3]);
    assert_eq!(send(&app, "/under").await.cache_status(), "hit");
    sleep(secs(3)).await;
    assert_eq!(bodies().await, ["v1", "v2", "v2"]);
    guard.clear().await.unwrap();
    assert_eq!(bodies().await, ["v2", "v3", "v3"]);
}

#[tokio::test(start_paused = true)]
async fn a_guard_applied_twice_sees_through_a_task_and_a_changed_key() {
    let guard = usual().build();
    let inner = Router::new().route("/", counting(&Counter::default())).layer(guard.clone());
    let relay = async move |mut request: Request| {
        request.headers_mut().insert("x-added", 1.into());
        tokio::spawn(inner.oneshot(request)).await.unwrap()
    };
    let app = Router::new().route("/", get(relay)).layer(guard);
    assert_eq!(send(&app, "/").await.cache_status(), "fwd=miss; stored");
    sleep(secs(121)).await;
    assert_eq!(send(&app, "/").await.body, "v2");
}

#[tokio::test(start_paused = true)]
async fn a_client_layer_does_not_trust_a_carried_original_uri() {
    let echo = tower::service_fn(async |request: Request| {
        Ok::<_, ()>(http::Response::new(Body::from(request.uri().to_string())))
    });
    let client = usual().build().layer(echo);
    for url in ["http://one/a", "http://one/b", "http://two/a", "/a", "/b"] {
        let mut request = request(url, &[]);
        request.extensions_mut().insert(OriginalUri("/front".parse().unwrap()));
        assert_eq!(Got::read(client.clone().oneshot(request).await.unwrap()).await.body, url);
    }
}

#[tokio::test(start_paused = true)]
async fn two_guards_are_not_taken_for_one() {
    let (outer, inner, counter) = (strict().build(), usual().build(), Counter::default());
    let app = Router::new()
        .fallback(async move || counter.next().to_string())
        .layer(inner.clone())
        .layer(outer.clone());
    assert!(inner.warm(app.clone(), [request("http://shop/", &[])]).await.is_complete());
    assert_eq!(send(&app, "http://shop/").await.body, "1");
    assert_eq!((outer.stats().misses, inner.stats().hits), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_forwarded_request_is_known_by_its_own_url() {
    let site = Site::versions(usual(), 200, &[]);
    let mut forwarded = request("http://upstream/inner", &[]);
    forwarded.extensions_mut().insert(OriginalUri(http::Uri::from_static("/outer")));
    site.start(forwarded).await.unwrap();
    assert_eq!(site.guard.stats().entries, 1);
    site.guard.invalidate_path("/inner").await.unwrap();
    assert_eq!(site.guard.stats().entries, 0);
}
