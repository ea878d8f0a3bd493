//! Warming through a real router.

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_stampede::Reason;
use tower_stampede::WarmOutcome::*;

use crate::site::*;

#[tokio::test(start_paused = true)]
async fn each_request_is_warmed_or_says_why_not() {
    let slow = async || {
        Body::from_stream(stream::iter(0..3).then(async |_| {
            sleep(secs(1)).await;
            Ok::<_, String>("a")
        }))
    };
    let guard = usual().build();
    let api = Router::new()
        .route("/page", get(async || "page"))
        .route("/slow", get(slow))
        .route("/login", get(async || [("set-cookie", "a=b")]))
        .route("/secret", get(async || http::StatusCode::FORBIDDEN))
        .layer(guard.clone());
    let app = Router::new().nest("/v1", api).route("/healthz", get(async || "ok"));
    let cases: [(&str, Headers, _); 8] = [
        ("http://shop/v1/page", &[], Stored),
        ("/v1/page?2", &[("host", "shop")], Stored),
        ("http://shop/v1/slow", &[], Stored),
        ("/v1/page", &[], NoHost),
        ("http://shop/v1/login", &[], NotStored(Reason::SetCookie)),
        ("http://shop/v1/secret", &[], NotStored(Reason::Status)),
        ("http://shop/v1/page", &[("cookie", "a=b")], Bypassed(Reason::Cookie)),
        ("http://shop/healthz", &[], NotReached),
    ];
    let report =
        guard.warm(app.clone(), cases.map(|(line, headers, _)| request(line, headers))).await;
    assert_eq!(report.outcomes(), cases.map(|(_, _, outcome)| outcome));
    for path in ["/v1/page", "/v1/page?2", "/v1/slow"] {
        let real =
            app.clone().oneshot(request(path, &[("host", "shop"), ("user-agent", "x")])).await;
        assert_eq!(Got::read(real.unwrap()).await.cache_status(), "hit");
    }

    let schedule = guard.keep_warm(app, || request("/v1/page", &[]));
    sleep(WORK).await;
    assert_eq!((schedule.last_outcome(), schedule.is_running()), (Some(NoHost), false));
}

#[tokio::test(start_paused = true)]
async fn an_inserted_response_is_held_to_the_rules() {
    let site = Site::versions(usual(), 200, &[]);
    let insert = async |headers| {
        site.guard.insert(request("http://shop/", &[]), response(200, headers, "published")).await
    };
    assert_eq!(insert(&[("set-cookie", "a=b")]).await, NotStored(Reason::SetCookie));
    assert_eq!(insert(&[]).await, Stored);
    assert_eq!(site.send("http://shop/", &[]).await.body, "published");
}
