//! HEAD, conditionals and ranges, answered per caller.

use axum::body::Body;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use crate::site::*;

const MODIFIED: &str = "Mon, 01 Jan 2024 00:00:00 GMT";
const LATER: &str = "TUE, 02 JAN 2024 00:00:00 GMT";
const EARLIER: &str = "Sunday, 31-Dec-23 00:00:00 GMT";

/// Its body arrives in parts, so that a leader reads it live.
fn digits(guard: tower_stampede::Builder<tower_stampede::Http>) -> Site {
    Site::new(guard, |_, _| {
        let parts = stream::iter(["012", "345", "6789"]).then(async |part| {
            sleep(WORK).await;
            Ok::<_, std::io::Error>(part)
        });
        let headers = [
            ("etag", "\"a\""),
            ("last-modified", MODIFIED),
            ("content-type", "text/plain"),
            ("content-length", "10"),
        ];
        response(200, &headers, Body::from_stream(parts))
    })
}

/// What a request gets as a leader, as a waiter and from the store, which must all agree.
async fn answer(line: &str, headers: Headers<'_>) -> Got {
    let site = digits(usual());
    let mut got =
        site.all([request(line, headers), request(line, headers), request("/", &[])]).await;
    let plain = got.pop().unwrap();
    assert_eq!((plain.status, plain.body.as_str()), (200, "0123456789"), "behind {headers:?}");
    got.push(site.send(line, headers).await);
    assert_eq!(
        (site.calls(), site.seen(1).method.as_str(), site.seen(1).headers.len()),
        (1, "GET", 0)
    );
    let essence = |got: &Got| {
        (got.status, got.body.clone(), got.header("content-length"), got.header("content-range"))
    };
    assert!(got.iter().all(|each| essence(each) == essence(&got[0])), "{got:?}");
    got.pop().unwrap()
}

#[tokio::test(start_paused = true)]
async fn head_gets_the_headers_of_get() {
    let got = answer("HEAD /", &[("range", "bytes=0-1")]).await;
    assert_eq!(
        (got.status, got.body.as_str(), got.header("content-length").as_str()),
        (200, "", "10")
    );
}

#[tokio::test(start_paused = true)]
async fn conditions_are_evaluated_as_rfc_9110_says() {
    let cases: &[(Headers, u16)] = &[
        (&[("if-none-match", "\"a\"")], 304),
        (&[("if-none-match", "W/\"a\"")], 304),
        (&[("if-none-match", "\"x,y\" , \"a\"")], 304),
        (&[("if-none-match", "\"x\""), ("if-none-match", "\"a\"")], 304),
        (&[("if-none-match", "*")], 304),
        (&[("if-none-match", "\"A\"")], 200),
        (&[("if-none-match", "a")], 200),
        (&[("if-none-match", "\"a")], 200),
        (&[("if-none-match", "\"x\"a\"y\"")], 200),
        (&[("if-modified-since", MODIFIED)], 304),
        (&[("if-modified-since", LATER)], 304),
        (&[("if-modified-since", EARLIER)], 200),
        (&[("if-modified-since", "yesterday")], 200),
        (&[("if-modified-since", LATER), ("if-modified-since", LATER)], 200),
        (&[("if-none-match", "\"x\""), ("if-modified-since", LATER)], 200),
        (&[("if-none-match", "\"a\""), ("if-modified-since", EARLIER)], 304),
        (&[("if-none-match", "\"a\""), ("range", "bytes=0-1")], 304),
    ];
    for (headers, status) in cases {
        let got = answer("/", headers).await;
        assert_eq!((got.status, got.header("etag").as_str()), (*status, "\"a\""), "{headers:?}");
        assert_eq!(got.body.is_empty() && got.header("content-type").is_empty(), *status == 304);
    }
}

#[tokio::test(start_paused = true)]
async fn conditions_do_not_apply_to_other_statuses() {
    let site = Site::versions(usual(), 301, &[("etag", "\"a\"")]);
    for _ in 0..2 {
        assert_eq!(
            site.send("/", &[("if-none-match", "\"a\""), ("range", "bytes=0-0")]).await.status,
            301
        );
    }
}

#[tokio::test(start_paused = true)]
async fn single_ranges_are_cut() {
    let whole = (200, "0123456789", "");
    let cases = [
        ("bytes=0-0", (206, "0", "bytes 0-0/10")),
        ("Bytes=2-6", (206, "23456", "bytes 2-6/10")),
        ("bytes=7-", (206, "789", "bytes 7-9/10")),
        ("bytes=7-99999999999999999999999", (206, "789", "bytes 7-9/10")),
        ("bytes=-2", (206, "89", "bytes 8-9/10")),
        ("bytes=-99", (206, "0123456789", "bytes 0-9/10")),
        ("bytes=10-", (416, "", "bytes */10")),
        ("bytes=-0", (416, "", "bytes */10")),
        ("bytes=0-1,4-5", whole),
        ("bytes=5-2", whole),
        ("lines=0-1", whole),
    ];
    for (range, expected) in cases {
        let got = answer("/", &[("range", range)]).await;
        assert_eq!(
            (got.status, got.body.as_str(), got.header("content-range").as_str()),
            expected,
            "{range}"
        );
        assert_eq!(got.header("content-length").parse().unwrap_or(0), got.body.len());
    }
}

#[tokio::test(start_paused = true)]
async fn if_range_needs_the_very_same_strong_validator() {
    for (validator, status) in [
        ("\"a\"", 206),
        (MODIFIED, 206),
        ("W/\"a\"", 200),
        ("\"b\"", 200),
        (LATER, 200),
        ("x", 200),
    ] {
        assert_eq!(
            answer("/", &[("range", "bytes=0-1"), ("if-range", validator)]).await.status,
            status,
            "{validator}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_tag_without_quotes_matches_its_echo() {
    let site = Site::versions(usual(), 200, &[("etag", "a")]);
    assert_eq!(site.send("/", &[("if-none-match", "a")]).await.status, 304);
}
