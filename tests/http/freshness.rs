//! Lifetimes, ages and stale windows (RFC 9111, 4.2; RFC 5861; RFC 9213).

use tokio::time::sleep;
use tower_stampede::{Builder, Http};

use crate::site::*;

const HORIZON: u64 = 300;

/// For how many seconds the first response is served, while the origin answers `later`.
pub async fn served_for(guard: Builder<Http>, headers: Headers<'_>, later: u16) -> u64 {
    let headers = response(200, headers, ()).headers().clone();
    let site = Site::new(guard, move |call, _| {
        let mut response = response(if call == 1 { 200 } else { later }, &[], format!("v{call}"));
        *response.headers_mut() = headers.clone();
        response
    });
    site.get().await;
    let began = tokio::time::Instant::now();
    for second in 0..HORIZON {
        tokio::time::sleep_until(began + secs(second)).await;
        if site.get().await.body != "v1" {
            return second;
        }
    }
    HORIZON
}

async fn fresh_for(headers: Headers<'_>) -> u64 {
    // The `ttl` must not show through a lifetime that is stated, however badly.
    served_for(strict().ttl(secs(77)).stale_while_revalidate(secs(0)), headers, 200).await
}

#[tokio::test(start_paused = true)]
async fn cache_control_is_read_as_people_write_it() {
    let cases = [
        ("max-age=10", 10),
        ("MAX-Age=10", 10),
        ("max-age=\"10\"", 10),
        ("max-age=0010", 10),
        ("  public ,,\tmax-age=10 , ", 10),
        ("x=\"max-age=99, no-store \\\" \", max-age=10", 10),
        ("x=max-age, max-age=10, immutable", 10),
        ("max-age=10, max-age=10", 10),
        ("max-age=99, s-maxage=10", 10),
        ("S-MaxAge=20, max-age=0", 20),
        ("max-age=2147483649", HORIZON),
        ("max-age=99999999999999999999999999999", HORIZON),
        ("public", 77),
    ];
    for (line, seconds) in cases {
        assert_eq!(fresh_for(&[("cache-control", line)]).await, seconds, "{line}");
    }
    assert_eq!(
        fresh_for(&[("cache-control", "max-age=99"), ("cache-control", "s-maxage=10")]).await,
        10
    );
}

#[tokio::test(start_paused = true)]
async fn an_invalid_lifetime_is_never_fresh() {
    for line in [
        "max-age=0",
        "max-age",
        "max-age=",
        "max-age=-10",
        "max-age=+10",
        "max-age=10.0",
        "max-age=10s",
        "max-age='10'",
        "max-age =10",
        "max-age= 10",
        "max-age=\"10",
        "max-age=10, max-age=20",
        "s-maxage=x, max-age=10",
        "max-age=x, max-age=10",
    ] {
        assert_eq!(
            fresh_for(&[("cache-control", line), ("expires", &date(100))]).await,
            0,
            "{line}"
        );
    }
}

/// The wall clock may tick between writing a date and reading it.
fn assert_near(seconds: u64, expected: u64) {
    assert!((expected - 2..=expected).contains(&seconds), "{seconds} is not {expected}");
}

#[tokio::test(start_paused = true)]
async fn expires_counts_from_date() {
    assert_near(fresh_for(&[("expires", &date(20))]).await, 20);
    assert_near(fresh_for(&[("expires", &date(20)), ("date", "soon")]).await, 20);
    assert_near(fresh_for(&[("expires", &date(1020)), ("date", &date(1000))]).await, 20);
    assert_near(fresh_for(&[("expires", &date(20)), ("date", &date(-1000))]).await, 20);
    assert_near(fresh_for(&[("expires", &date(20)), ("age", "5")]).await, 15);
    assert_eq!(fresh_for(&[("expires", "0"), ("cache-control", "max-age=10")]).await, 10);
    assert_eq!(fresh_for(&[("expires", &date(100)), ("cache-control", "s-maxage=10")]).await, 10);
}

#[tokio::test(start_paused = true)]
async fn all_three_date_forms_are_read_in_any_case() {
    for form in [
        "Thu, 18 Aug 2061 02:01:28 GMT",
        "Thursday, 18-Aug-61 02:01:28 GMT",
        "Thu Aug 18 02:01:28 2061",
    ] {
        for text in [form.to_owned(), form.to_uppercase(), form.to_lowercase()] {
            assert_eq!(
                fresh_for(&[("date", "Thu, 18 Aug 2061 02:01:18 GMT"), ("expires", &text)]).await,
                10,
                "{text}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_invalid_or_past_expires_has_expired() {
    let zones = ["UTC", "AEST", "+0000"].map(|zone| date(100).replace("GMT", zone));
    for text in [
        "0",
        "-1",
        "",
        "never",
        "2061-08-18T02:01:28Z",
        &date(-10),
        &zones[0],
        &zones[1],
        &zones[2],
    ] {
        assert_eq!(fresh_for(&[("expires", text)]).await, 0, "{text}");
    }
    assert_eq!(fresh_for(&[("expires", &date(100)), ("expires", &date(200))]).await, 0);
}

#[tokio::test(start_paused = true)]
async fn age_on_arrival_is_spent_lifetime() {
    let life = ("cache-control", "max-age=30");
    // RFC 9111, 5.1: the first member counts, and an invalid field is ignored.
    let cases = [
        ("20", 10),
        ("20, 0", 10),
        ("0, 20", 30),
        ("31", 0),
        ("99999999999999999999", 0),
        ("abc", 30),
        ("-20", 30),
        ("20.0", 30),
    ];
    for (age, seconds) in cases {
        assert_eq!(fresh_for(&[life, ("age", age)]).await, seconds, "{age}");
    }
    assert_eq!(fresh_for(&[life, ("age", "20"), ("age", "0")]).await, 10);
    assert_eq!(
        fresh_for(&[("cache-control", "max-age=99999999999"), ("age", "99999999999")]).await,
        0
    );
    assert_near(fresh_for(&[life, ("date", &date(-20)), ("age", "5")]).await, 10);
}

#[tokio::test(start_paused = true)]
async fn a_hit_reports_its_age_and_keeps_its_date() {
    let sent = date(0);
    let site = Site::versions(
        strict(),
        200,
        &[("cache-control", "max-age=999999"), ("age", "5"), ("date", &sent)],
    );
    site.get().await;
    let mut age = 5;
    for step in [0, 4, 1, 89, 1, 899, 1, 8999, 1, 500_000] {
        sleep(secs(step)).await;
        age += step;
        let got = site.get().await;
        assert_eq!((got.header("age"), got.header("date")), (age.to_string(), sent.clone()));
    }
}

#[tokio::test(start_paused = true)]
async fn age_counts_from_the_request() {
    let site = Site::versions(strict(), 200, &[("cache-control", "max-age=10")]);
    site.get().await;
    sleep(secs(1) - WORK).await;
    assert_eq!(site.get().await.header("age"), "1");
    sleep(secs(9)).await;
    assert_eq!(site.get().await.body, "v2");
}

#[tokio::test(start_paused = true)]
async fn a_response_slower_than_its_lifetime_still_serves_its_waiters() {
    let site = Site::versions(strict(), 200, &[("cache-control", "s-maxage=5"), ("age", "6")]);
    assert_eq!(bodies(&site.crowd(5).await), ["v1"; 5]);
}

#[tokio::test(start_paused = true)]
async fn stale_is_served_only_as_allowed() {
    let lenient = || usual().stale_while_revalidate(secs(40)).stale_if_error(secs(50));
    // Under a failing origin: with default options, and with windows set by the user.
    let cases = [
        ("max-age=10", 10, 60),
        ("max-age=10, stale-while-revalidate=20, stale-if-error=0", 30, 30),
        ("max-age=10, Stale-If-Error=\"100\"", 110, 110),
        ("max-age=10, stale-if-error=x, stale-while-revalidate=-1", 10, 10),
        ("max-age=10, must-revalidate, stale-if-error=100", 10, 10),
        ("max-age=10, proxy-revalidate, stale-while-revalidate=100", 10, 10),
        ("s-maxage=10", 10, 10),
        ("s-maxage=10, stale-while-revalidate=20", 30, 30),
        ("s-maxage=10, stale-if-error=20", 30, 30),
        ("s-maxage=0, stale-while-revalidate=20", 20, 20),
        ("must-revalidate", 60, 60),
    ];
    for (line, by_default, when_lenient) in cases {
        let headers = [("cache-control", line)];
        let got =
            (served_for(usual(), &headers, 503).await, served_for(lenient(), &headers, 503).await);
        assert_eq!(got, (by_default, when_lenient), "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn stale_if_error_covers_failures_and_no_other_status() {
    for (status, seconds) in [(500, 40), (502, 40), (504, 40), (429, 40), (404, 10), (403, 10)] {
        for guard in [strict(), strict().trust_vary()] {
            assert_eq!(
                served_for(guard, &[("cache-control", "max-age=10, stale-if-error=30")], status)
                    .await,
                seconds,
                "{status}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_targeted_field_replaces_cache_control_and_expires() {
    let far = date(200);
    let cases: &[(Headers, u64)] = &[
        (&[("x-cache", "max-age=10"), ("cache-control", "no-store"), ("expires", "0")], 10),
        (&[("x-cache", "Max-Age=10;x=1, foo"), ("cache-control", "max-age=99")], 10),
        (&[("x-cache", "public"), ("x-cache", "max-age=10")], 10),
        (&[("x-cache", "max-age=30"), ("age", "20")], 10),
        (&[("x-cache", "max-age=99999999999")], HORIZON),
        (&[("x-first", "max-age=5"), ("x-cache", "max-age=10")], 5),
        (&[("x-other", "no-store"), ("cache-control", "max-age=10")], 10),
        (&[("x-cache", "foo"), ("expires", &far)], 77),
        (&[("x-cache", "private"), ("cache-control", "max-age=99")], 0),
        (&[("x-cache", "no-store"), ("cache-control", "max-age=99")], 0),
        (&[("x-cache", "no-cache"), ("cache-control", "max-age=99")], 0),
        (&[("x-cache", "max-age=0"), ("expires", &far)], 0),
        (&[("x-cache", "max-age=\"10\"")], 0),
        (&[("x-cache", "max-age=10.5")], 0),
        // Empty or unreadable, it is ignored, though never in favour of sharing more.
        (&[("x-cache", ""), ("cache-control", "max-age=10")], 10),
        (&[("x-cache", "max-age=99, &&"), ("cache-control", "max-age=10")], 10),
        (&[("x-cache", "max-age =99")], 0),
        (&[("x-cache", "private &"), ("cache-control", "max-age=10")], 0),
    ];
    for (headers, seconds) in cases {
        let guard = strict()
            .ttl(secs(77))
            .stale_while_revalidate(secs(0))
            .targeted_field("X-First")
            .targeted_field("X-Cache");
        assert_eq!(served_for(guard, headers, 200).await, *seconds, "{headers:?}");
    }
}

#[test]
fn a_hot_response_is_the_same_on_every_thread() {
    let site = Site::versions(
        strict(),
        200,
        &[("cache-control", "max-age=999"), ("x-a", "1"), ("x-a", "2")],
    );
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime().block_on(site.get());
    let hammer = async || {
        for _ in 0..20_000 {
            let got = site.get().await;
            assert_eq!([got.header("x-a"), got.cache_status(), got.body], ["1, 2", "hit", "v1"]);
            assert!(got.headers.len() == 6 && got.headers.contains_key("age"));
        }
    };
    std::thread::scope(|scope| _ = [(); 3].map(|()| scope.spawn(|| runtime().block_on(hammer()))));
}

#[tokio::test(start_paused = true)]
async fn every_stale_hit_of_a_busy_entry_says_so() {
    let site = Site::versions(usual(), 200, &[]);
    site.get().await;
    tokio::time::sleep(secs(61)).await;
    for _ in 0..10 {
        let got = site.get().await;
        assert_eq!([got.cache_status(), got.header("age")], ["hit; detail=stale", "61"]);
        tokio::time::advance(WORK / 400).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_forbids_storing_starts_no_refresh() {
    let site = Site::versions(usual(), 200, &[]);
    site.get().await;
    sleep(secs(61)).await;
    assert_eq!(site.send("/", &[("cache-control", "no-store")]).await.body, "v1");
    sleep(secs(1)).await;
    assert_eq!(site.calls(), 1);
}
