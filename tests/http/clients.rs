//! The guard around reqwest, on real sockets.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::response::Redirect;
use axum::routing::{any, get};
use futures_util::future::join_all;
use reqwest::Client;
use reqwest_middleware::{ClientWithMiddleware, Error};
use tower_stampede::{Builder, HttpClient, OriginBudget, Shed, StampedeGuardLayer};

use crate::site::*;

fn guard() -> Builder<HttpClient> {
    StampedeGuardLayer::http_client().ttl(secs(60))
}

fn client(token: &str) -> Client {
    let headers = [(http::header::AUTHORIZATION, token.parse().unwrap())];
    Client::builder().no_proxy().default_headers(headers.into_iter().collect()).build().unwrap()
}

/// Answers with what it was sent, and with the status that the path ends in.
async fn api() -> (SocketAddr, Counter) {
    let calls = Counter::default();
    let counter = calls.clone();
    let echo = async move |request: Request| {
        counter.next();
        let sent = ["authorization", "cookie", "referer"].map(|name| text(request.headers(), name));
        let status = request.uri().path()[1..].parse().unwrap_or(200);
        let headers =
            [("cache-control", "private"), ("set-cookie", "__cf_bm=1"), ("retry-after", "20")];
        slowly(response(status, &headers, format!("{} {}", sent.join(" "), request.uri()))).await
    };
    let app = Router::new().route("/latest", get(Redirect::temporary("/v2"))).fallback(any(echo));
    (serve(app).await, calls)
}

async fn read(request: reqwest_middleware::RequestBuilder) -> String {
    request.send().await.unwrap().text().await.unwrap()
}

fn cause(error: &Error) -> &tower_stampede::Error {
    let Error::Middleware(error) = error else { panic!("{error:?}") };
    error.downcast_ref().unwrap()
}

#[tokio::test]
async fn each_identity_has_its_own_entries_and_nothing_is_taken_off() {
    let ((address, calls), guard) = (api().await, guard().build());
    let (url, [ann, bob]) =
        (format!("http://{address}/?gclid=1"), ["ann", "bob"].map(|it| guard.reqwest(client(it))));
    let crowd = async |client: &ClientWithMiddleware, name: &str, value: &str| {
        let request = |number: u32| {
            client.get(&url).header(name, value).header("x-request-id", number).timeout(secs(9))
        };
        let mut answers = join_all((0..20).map(request).map(read)).await;
        answers.dedup();
        answers.concat()
    };
    for _ in 0..2 {
        assert_eq!(crowd(&ann, "accept", "*/*").await, "ann   /?gclid=1");
        assert_eq!(crowd(&bob, "accept", "*/*").await, "bob   /?gclid=1");
        assert_eq!(crowd(&bob, "authorization", "eve").await, "eve   /?gclid=1");
        assert_eq!(crowd(&bob, "cookie", "_ga=1").await, "bob _ga=1  /?gclid=1");
        assert_eq!(crowd(&bob, "referer", "app").await, "bob  app /?gclid=1");
    }
    assert_eq!(calls.count(), 5);
    read(bob.post(&url).body("a write")).await;
    read(ann.get(&url)).await;
    assert_eq!(calls.count(), 7, "a write invalidates its URL");
}

#[tokio::test]
async fn a_response_knows_its_url_and_a_redirect_is_followed_each_time() {
    let ((address, calls), api) = (api().await, guard().build().reqwest(client("ann")));
    for (path, led_to) in [("/page", "/page"), ("/latest", "/v2")].repeat(2) {
        for response in
            join_all([(); 3].map(|()| api.get(format!("http://{address}{path}")).send())).await
        {
            let response = response.unwrap();
            assert_eq!(
                (response.url().path(), response.headers().get("stampede-final-url")),
                (led_to, None)
            );
        }
    }
    assert_eq!(calls.count(), 3);
}

#[tokio::test]
async fn a_refusal_is_not_sent_twice_and_a_pause_is_obeyed() {
    let ((address, calls), api) = (api().await, guard().build().reqwest(client("ann")));
    for status in [401, 429, 429, 429] {
        assert_eq!(
            api.get(format!("http://{address}/{status}")).send().await.unwrap().status(),
            status
        );
    }
    assert_eq!(calls.count(), 2);
}

#[tokio::test]
async fn every_waiter_gets_the_error_that_the_call_met() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let slow = Client::builder().no_proxy().timeout(WORK).build().unwrap();
    let guard = guard().build();
    let api = guard.reqwest(slow);
    for result in join_all((0..10).map(|_| api.get(&url).send())).await {
        let error = result.unwrap_err();
        assert!(cause(&error).downcast_ref::<reqwest::Error>().unwrap().is_timeout());
        assert!(error.to_string().contains(&url), "{error}");
    }
    assert_eq!(guard.stats().origin_calls, 2);

    let budget = OriginBudget::builder().max_concurrent(1).max_wait(WORK).build();
    let api = StampedeGuardLayer::http_client().budget(budget).build().reqwest(client("ann"));
    tokio::spawn(api.get(&url).send());
    tokio::time::sleep(WORK).await;
    let shed = api.get(format!("{url}other")).send().await.unwrap_err();
    assert!(cause(&shed).downcast_ref::<Shed>().is_some());
    let late = api.get(&url).timeout(Duration::from_millis(20)).send().await.unwrap_err();
    assert!(late.to_string().contains("timed out"), "a waiter keeps its own deadline: {late}");
}

#[tokio::test]
async fn a_short_time_out_covers_its_own_request_and_body_and_no_other() {
    let slow = async || slowly(slow_body(10 * WORK, "late".into())).await;
    let url = format!("http://{}/", serve(Router::new().fallback(slow)).await);
    let (guard, fetch) = (guard().build(), async |request: reqwest_middleware::RequestBuilder| {
        request.send().await.ok()?.text().await.ok()
    });
    let api = guard.reqwest(client("ann"));
    let requests = [WORK / 4, WORK / 2, 5 * WORK, secs(60)].map(|it| api.get(&url).timeout(it));
    assert_eq!(join_all(requests.map(fetch)).await, [None, None, None, Some("late".into())]);
    assert_eq!(guard.stats().origin_calls, 1);
}

#[tokio::test]
async fn a_head_or_a_range_is_sent_as_it_is() {
    let signed = async |request: Request| {
        let is_as_signed = request.method() == "HEAD" || request.headers().contains_key("range");
        response(if is_as_signed { 200 } else { 403 }, &[], ())
    };
    let url = format!("http://{}/", serve(Router::new().fallback(signed)).await);
    let api = guard().build().reqwest(client("ann"));
    for request in [api.head(&url), api.get(&url).header("range", "bytes=0-9")] {
        assert_eq!(request.send().await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn a_validator_of_one_target_of_a_redirect_does_not_vouch_for_the_next() {
    let releases = Counter::default();
    let latest = async move || Redirect::temporary(&format!("/v{}", releases.next().min(2)));
    let file = async |request: Request| match request.headers().contains_key("if-none-match") {
        true => response(304, &[], ()),
        false => response(200, &[("etag", "\"1\"")], request.uri().to_string()),
    };
    let address = serve(Router::new().route("/latest", get(latest)).fallback(file)).await;
    let api = guard().build().reqwest(client("ann"));
    for expected in ["/v1", "/v2"] {
        assert_eq!(read(api.get(format!("http://{address}/latest"))).await, expected);
    }
}
