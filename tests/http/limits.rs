//! Each limit in the manual: input at it is shared, and input past it, however far, passes through
//! whole and is not kept.

use std::ops::Range;

use axum::body::Body;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use http_body_util::BodyExt;
use tower_stampede::Tags;

use crate::site::*;

fn lines(prefix: &str, numbers: Range<usize>) -> HeaderMap {
    let name = |number| HeaderName::try_from(format!("{prefix}{number}")).unwrap();
    numbers.map(|number| (name(number), HeaderValue::from_static("a"))).collect()
}

fn list(count: usize) -> String {
    (0..count).map(|number| format!("a{number}")).collect::<Vec<_>>().join(", ")
}

fn with_trailers(trailers: HeaderMap) -> Body {
    Body::new(Body::from("page").with_trailers(async { Some(Ok(trailers)) }))
}

/// What the guard says of the second of two equal requests.
async fn second_status(
    request: impl Fn() -> Request<Body>,
    adorn: impl Fn(&mut Response<Body>) + Send + Sync + 'static,
) -> String {
    let site = Site::new(usual(), move |_, _| {
        let mut response = response(200, &[], "page");
        adorn(&mut response);
        response
    });
    site.start(request()).await.unwrap();
    let got = site.start(request()).await.unwrap();
    assert_eq!((got.body.as_str(), &site.seen(1).headers), ("page", request().headers()));
    let stats = site.guard.stats();
    assert!(stats.hits == 1 || stats.bytes.unwrap() < 1000, "{stats:?}");
    got.cache_status()
}

#[tokio::test(start_paused = true)]
async fn a_huge_request_bypasses() {
    for (length, status) in [(16_000, "hit"), (16_400, "key-too-long"), (65_000, "key-too-long")] {
        let request = || request(&format!("/{}", "a".repeat(length)), &[]);
        assert_eq!(second_status(request, |_| {}).await.replace("fwd=bypass; detail=", ""), status);
    }
    let cases = [
        ("x-keyed-", 64, "hit"),
        ("x-keyed-", 65, "key-too-long"),
        ("x-b3-", 1000, "hit"),
        ("x-b3-", 1001, "too-large"),
        ("x-keyed-", 20_000, "too-large"),
    ];
    for (prefix, count, status) in cases {
        let request = || {
            let mut request = request("/", &[]);
            *request.headers_mut() = lines(prefix, 0..count);
            request
        };
        assert_eq!(second_status(request, |_| {}).await.replace("fwd=bypass; detail=", ""), status);
    }
}

#[tokio::test(start_paused = true)]
async fn a_huge_response_is_not_shared() {
    type Adorn = fn(&mut Response<Body>, usize);
    let cases: [(Adorn, usize, &str); 5] = [
        (|it, count| *it.body_mut() = with_trailers(lines("x-", 0..count)), 1000, "too-large"),
        (|it, count| it.headers_mut().extend(lines("x-", 0..count)), 1000, "too-large"),
        (
            |it, count| _ = it.extensions_mut().insert(Tags::new(list(count).split(','))),
            1000,
            "too-large",
        ),
        (
            |it, count| _ = it.headers_mut().insert("cache-groups", list(count).parse().unwrap()),
            1000,
            "too-large",
        ),
        (|it, count| _ = it.headers_mut().insert("vary", list(count).parse().unwrap()), 32, "vary"),
    ];
    for (adorn, limit, reason) in cases {
        let status =
            async |count| second_status(|| request("/", &[]), move |it| adorn(it, count)).await;
        assert_eq!(status(limit).await, "hit");
        for count in [limit + 1, 20_000] {
            assert_eq!(status(count).await, format!("fwd=miss; detail={reason}"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn huge_lists_of_private_headers_are_obeyed() {
    let lists = [
        ("connection", list(100_000)),
        ("cache-control", format!("private=\"{}\"", list(100_000))),
    ];
    for (name, value) in lists {
        let site = Site::new(usual(), move |_, _| {
            let mut response = response(200, &[(name, &value)], "page");
            response.headers_mut().extend(lines("a", 99_010..100_001));
            response
        });
        site.get().await;
        let got = site.get().await;
        assert_eq!(
            [got.cache_status(), got.header("a99999"), got.header("a100000")],
            ["hit", "", "a"]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn long_keys_and_tags_count_against_the_capacity() {
    let bytes = async |key: usize, tag: usize| {
        let site = Site::new(usual(), move |_, _| {
            let mut response = response(200, &[], ());
            response.extensions_mut().insert(Tags::new(["t".repeat(tag)]));
            response
        });
        site.send("/", &[("x-tenant", &"k".repeat(key))]).await;
        site.guard.stats().bytes.unwrap()
    };
    let least = bytes(1, 1).await;
    // Each is held twice at the most.
    for more in [bytes(10_001, 1).await - least, bytes(1, 10_001).await - least] {
        assert!((10_000..=20_000).contains(&more), "{more}");
    }
}
