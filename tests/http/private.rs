//! A server's per-user scope, as a private cache.

use tokio::time::sleep;

use crate::site::*;

const ANN: Headers = &[("authorization", "Bearer ann")];

#[tokio::test(start_paused = true)]
async fn private_responses_are_kept_for_a_request_that_names_its_user() {
    let guard = usual().private().key_on_cookie(["session", "lang"]).key_on_header("x-tenant");
    let site = Site::versions(guard, 200, &[("cache-control", "private, s-maxage=0")]);
    for (headers, expected) in [
        (ANN, ["v1", "v1"]),
        (&[("authorization", "Bearer bob")], ["v2", "v2"]),
        (&[("cookie", "session=ann; lang=en; _ga=1")], ["v3", "v3"]),
        (&[("cookie", "lang=en")], ["v4", "v5"]),
        (&[("x-tenant", "shop")], ["v6", "v7"]),
        (&[], ["v8", "v9"]),
    ] {
        let got = [site.send("/", headers).await, site.send("/", headers).await];
        assert_eq!(bodies(&got), expected, "{headers:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn caches_downstream_are_told_nothing_that_would_make_them_share() {
    let headers = [
        ("cache-control", "Public, max-age=5, s-maxage=600"),
        ("edge-control", "max-age=60"),
        ("cdn-cache-control", "max-age=60"),
        ("cache-groups", "\"user:7\""),
    ];
    let site = Site::versions(usual().private().targeted_field("edge-control"), 200, &headers);
    let mut got = site.all([request("/", ANN), request("/", ANN)]).await;
    sleep(secs(30)).await;
    got.extend([site.send("/", ANN).await, site.send("/", &[("cookie", "unknown=1")]).await]);
    site.guard.invalidate_tag("user:7").await.unwrap();
    got.push(site.send("/", ANN).await);
    assert_eq!(bodies(&got), ["v1", "v1", "v1", "v2", "v3"]);
    for got in got {
        assert_eq!(headers.map(|(name, _)| got.header(name)), ["private, max-age=5", "", "", ""]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_no_cache_response_is_revalidated_by_one_call_for_each_crowd() {
    let site = Site::new(usual().private(), |_, request| {
        let status = if request.headers.contains_key("if-none-match") { 304 } else { 200 };
        response(status, &[("cache-control", "no-cache"), ("etag", "\"a\"")], "page")
    });
    for crowd in 1..=3 {
        assert_eq!(bodies(&site.all((0..20).map(|_| request("/", ANN))).await), ["page"; 20]);
        assert_eq!(
            (site.calls(), site.seen(crowd).headers.contains_key("if-none-match")),
            (crowd, crowd > 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_cookie_that_may_open_a_session_stops_sharing() {
    for (headers, calls) in [
        (&[("set-cookie", "__cf_bm=1; Path=/"), ("set-cookie", "AWSALB=2")][..], 1),
        (&[("set-cookie", "edge=1"), ("cache-control", "private, max-age=60")], 1),
        (&[("set-cookie", "__cf_bm=1"), ("set-cookie", "session=1")], 5),
        (&[("cache-control", "no-store")], 5),
    ] {
        let site = Site::versions(usual().private(), 200, headers);
        let got = site.all((0..5).map(|_| request("/", ANN))).await;
        assert_eq!(site.calls(), calls, "{headers:?}");
        assert!(got.iter().filter(|it| it.headers.contains_key("set-cookie")).count() <= calls);
    }
}

#[test]
fn it_is_refused_beside_trust_vary() {
    for builder in [usual().private().trust_vary(), usual().trust_vary().private()] {
        assert_eq!(builder.try_build().unwrap_err().option(), "private");
    }
}
