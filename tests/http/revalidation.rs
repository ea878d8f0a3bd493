//! Conditional refreshes, and what a 304 updates (RFC 9111, 3.2 and 4.3).

use tokio::time::sleep;
use tower_stampede::Tags;

use crate::site::*;

const MODIFIED: &str = "Mon, 01 Jan 2024 00:00:00 GMT";

/// A site whose entry has expired, and whose origin answers a conditional with a 304 of `update`.
async fn expired(update: Headers<'static>) -> Site {
    let site = Site::new(strict(), move |call, request| {
        if request.headers.contains_key("if-none-match") {
            return response(304, update, ());
        }
        let headers = [
            ("etag", "\"a\""),
            ("last-modified", MODIFIED),
            ("cache-control", "max-age=10"),
            ("age", "5"),
            ("x-a", "old"),
            ("x-a", "older"),
            ("x-b", "kept"),
            ("content-length", "2"),
        ];
        let mut response = response(200, &headers, format!("v{call}"));
        response.extensions_mut().insert(Tags::new(["tea"]));
        response
    });
    site.get().await;
    sleep(secs(1000)).await;
    site
}

#[tokio::test(start_paused = true)]
async fn a_304_updates_the_stored_headers_and_serves_the_crowd() {
    let site = expired(&[
        ("etag", "\"a\""),
        ("cache-control", "max-age=100"),
        ("x-a", "new"),
        ("content-length", "0"),
        ("content-encoding", "gzip"),
    ])
    .await;
    let mut got = site.crowd(3).await;
    sleep(secs(50)).await;
    got.push(site.get().await);
    for got in &got {
        let headers =
            ["x-a", "x-b", "content-length", "content-encoding"].map(|name| got.header(name));
        assert_eq!((got.status, got.body.as_str()), (200, "v1"));
        assert_eq!(headers, ["new", "kept", "2", ""]);
    }
    assert_eq!(
        (got[3].header("age"), got[3].cache_status(), site.calls()),
        ("50".into(), "hit".into(), 2)
    );
    let sent = site.seen(2).headers;
    assert_eq!(
        [text(&sent, "if-none-match"), text(&sent, "if-modified-since")],
        ["\"a\"", MODIFIED]
    );
}

#[tokio::test(start_paused = true)]
async fn a_bare_304_renews_the_stored_lifetime_and_tags() {
    let site = expired(&[]).await;
    site.get().await;
    sleep(secs(9)).await;
    assert_eq!(site.get().await.cache_status(), "hit");
    site.guard.invalidate_tag("tea").await.unwrap();
    assert_eq!(site.get().await.body, "v3");
}

#[tokio::test(start_paused = true)]
async fn the_clients_own_condition_is_answered_from_the_result() {
    for (tag, status) in [("\"a\"", 304), ("\"other\"", 200)] {
        let site = expired(&[]).await;
        assert_eq!(site.send("/", &[("if-none-match", tag)]).await.status, status);
        assert_eq!(text(&site.seen(2).headers, "if-none-match"), "\"a\"");
    }
}

#[tokio::test(start_paused = true)]
async fn a_304_for_another_tag_updates_nothing() {
    let site = expired(&[("etag", "\"b\""), ("cache-control", "max-age=100")]).await;
    let got = site.get().await;
    assert_eq!((got.body.as_str(), got.header("etag").as_str()), ("v1", "\"a\""));
    assert_eq!(site.get().await.body, "v3");
}

#[tokio::test(start_paused = true)]
async fn a_304_that_sets_a_cookie_is_not_shared() {
    let site = expired(&[("set-cookie", "a=b")]).await;
    let got = site.crowd(2).await;
    assert_eq!(bodies(&got), ["v1", "v3"]);
    assert_eq!([got[0].header("set-cookie"), got[1].header("set-cookie")], ["a=b", ""]);
}

#[tokio::test(start_paused = true)]
async fn a_purged_entry_is_not_revalidated() {
    let site = expired(&[]).await;
    site.guard.invalidate_path("/").soft().await.unwrap();
    assert_eq!(site.get().await.body, "v2");
}

#[tokio::test(start_paused = true)]
async fn a_full_response_replaces_the_entry() {
    let site = Site::versions(
        strict(),
        200,
        &[("last-modified", MODIFIED), ("cache-control", "max-age=0")],
    );
    site.get().await;
    assert_eq!(site.get().await.body, "v2");
    assert_eq!(text(&site.seen(2).headers, "if-modified-since"), MODIFIED);
}

#[tokio::test(start_paused = true)]
async fn each_variant_revalidates_with_its_own_tag() {
    let site = Site::new(usual(), |_, request| {
        let agent = text(&request.headers, "user-agent");
        let status = if request.headers.contains_key("if-none-match") { 304 } else { 200 };
        response(status, &[("vary", "user-agent"), ("etag", &format!("\"{agent}\""))], agent)
    });
    for round in 0..2 {
        for (index, agent) in ["a", "b"].into_iter().enumerate() {
            assert_eq!(site.send("/", &[("user-agent", agent)]).await.body, agent);
            let sent = text(&site.seen(2 * round + index + 1).headers, "if-none-match");
            assert_eq!(sent, if round == 0 { String::new() } else { format!("\"{agent}\"") });
        }
        sleep(secs(200)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_whole_200_is_revalidated() {
    // A 304 would turn any other into one.
    for (line, status, body) in [("/", 404, "gone"), ("HEAD /", 200, "")] {
        let headers = [("cache-control", "max-age=1"), ("etag", "\"a\"")];
        let site = Site::new(strict(), move |_, _| response(status, &headers, body));
        site.send(line, &[]).await;
        sleep(secs(2)).await;
        site.send(line, &[]).await;
        assert_eq!(text(&site.seen(2).headers, "if-none-match"), "", "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_304_does_not_save_an_entry_from_a_large_purge() {
    let site = Site::new(strict(), |call, request| {
        let status = if request.headers.contains_key("if-none-match") { 304 } else { 200 };
        response(status, &[("cache-control", "max-age=1"), ("etag", "\"a\"")], format!("v{call}"))
    });
    site.all((100..300).map(|number| request(&format!("/{number}"), &[]))).await;
    sleep(secs(2)).await;
    let mut purge = site.guard.invalidate_prefix("/").into_future();
    assert!(futures_util::future::poll_immediate(&mut purge).await.is_none());
    site.send("/299", &[]).await;
    purge.await.unwrap();
    assert_eq!(site.send("/299", &[]).await.body, "v201");
}
