//! QUERY, and POSTs that read.

use axum::Router;
use axum::body::Body;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_stampede::{BodyKeyed, Builder};

use crate::site::*;

fn searching() -> Builder<BodyKeyed> {
    usual()
        .key_on_body()
        .post_reads("/{shop}/search", |_| true)
        .post_reads("/graphql", |body| body.starts_with(b"query"))
}

/// Answers with the number of the call, the method, any validator and the body.
fn echoing(guard: Builder<BodyKeyed>) -> Router {
    let counter = Counter::default();
    let echo = async move |method: http::Method, headers: http::HeaderMap, body: String| {
        let call = counter.next();
        sleep(WORK).await;
        ([("etag", "\"a\"")], format!("{call} {method} {}{body}", text(&headers, "if-none-match")))
    };
    Router::new().fallback(echo).layer(guard.build())
}

async fn send(app: &Router, line: &str, headers: Headers<'_>, body: impl Into<Body>) -> Got {
    Got::read(app.clone().oneshot(request(line, headers).map(|_| body.into())).await.unwrap()).await
}

/// A body of unknown length, with `pause` before each part.
fn trickle(pause: std::time::Duration, parts: &'static [&'static str]) -> Body {
    Body::from_stream(stream::iter(parts).then(move |part| async move {
        sleep(pause).await;
        if *part == "error" { Err("a scripted error") } else { Ok(*part) }
    }))
}

#[tokio::test(start_paused = true)]
async fn equal_bodies_share_a_call_and_others_do_not() {
    let app = echoing(searching());
    let got =
        join_all((0..100).map(|n| send(&app, "POST /a/search", &[], ["tea", "rye"][n % 2]))).await;
    assert_eq!(bodies(&got), ["1 POST tea", "2 POST rye"].repeat(50));
    assert_eq!(
        send(&app, "POST /a/search", &[], trickle(WORK, &["t", "ea"])).await.body,
        "1 POST tea"
    );
    for expected in ["3 QUERY tea", "4 GET ", "5 QUERY "] {
        let (method, body) = expected[2..].split_once(' ').unwrap();
        for _ in 0..2 {
            assert_eq!(send(&app, &format!("{method} /a/search"), &[], body).await.body, expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_header_rules_hold_and_the_media_type_is_always_keyed() {
    for (guard, name) in [
        (searching(), "x-api-key"),
        (searching(), "cookie"),
        (searching().trust_vary(), "content-type"),
        (searching().ignore_header("content-encoding"), "content-encoding"),
    ] {
        let app = echoing(guard);
        assert_eq!(send(&app, "QUERY /", &[(name, "a")], "tea").await.body, "1 QUERY tea");
        assert_eq!(send(&app, "QUERY /", &[(name, "b")], "tea").await.body, "2 QUERY tea");
    }
}

#[tokio::test(start_paused = true)]
async fn no_write_is_swallowed_and_each_invalidates_its_url() {
    let app = echoing(searching());
    let steps = [
        ("POST /graphql", "query", 1),
        ("POST /graphql", "query", 1),
        ("POST /graphql", "mutation", 2),
        ("POST /graphql", "mutation", 3),
        ("POST /graphql", "query", 4),
        ("POST /a/search/save", "", 5),
        ("POST /a/search/save", "", 6),
        ("PUT /a/search", "", 7),
        ("PUT /a/search", "", 8),
    ];
    for (line, body, call) in steps {
        assert!(
            send(&app, line, &[], body).await.body.starts_with(&format!("{call} ")),
            "{line} {body}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_cannot_be_keyed_passes_through_whole() {
    let app = echoing(searching().max_request_body(4));
    let cases = [
        (Body::from("abcd"), "1 QUERY abcd", "fwd=miss; stored"),
        (Body::from("abcde"), "2 QUERY abcde", "fwd=bypass; detail=too-large"),
        (trickle(WORK, &["abc", "de", "f"]), "3 QUERY abcdef", "fwd=bypass; detail=too-large"),
        (trickle(WORK * 3, &["ab", "cd"]), "4 QUERY abcd", "fwd=bypass; detail=stream"),
    ];
    for (body, expected, status) in cases {
        let got = send(&app, "QUERY /", &[], body).await;
        assert_eq!((got.body.as_str(), got.cache_status().as_str()), (expected, status));
    }
    assert_eq!(send(&app, "QUERY /", &[], trickle(WORK, &["abcd", "error"])).await.status, 400);
}

#[tokio::test(start_paused = true)]
async fn a_query_is_revalidated_and_a_post_is_not() {
    for (line, refreshed, conditional) in
        [("QUERY /", "2 QUERY \"a\"tea", 304), ("POST /a/search", "2 POST tea", 200)]
    {
        let app = echoing(searching());
        send(&app, line, &[], "tea").await;
        sleep(secs(200)).await;
        assert_eq!(send(&app, line, &[], "tea").await.body, refreshed);
        assert_eq!(
            send(&app, line, &[("if-none-match", "\"a\"")], "tea").await.status,
            conditional
        );
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_final_wildcard_reaches_the_posts_below() {
    let app = echoing(searching().post_reads("/reports/*", |_| true));
    for (line, status) in [("POST /reports/a/b", "hit"), ("POST /graphql/a", "fwd=method")] {
        send(&app, line, &[], "query").await;
        assert_eq!(send(&app, line, &[], "query").await.cache_status(), status);
    }
}
