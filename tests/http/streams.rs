//! One call feeds the whole crowd, however slow or large its body.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http::Response;
use tokio::time::{Instant, sleep, timeout};
use tower_stampede::{Builder, Http, OriginBudget, Tags};

use crate::bodies::{next_data, parts};
use crate::feed::*;
use crate::site::*;

const ZERO: Duration = Duration::ZERO;

/// A site whose every page is a feed, with its length in a header if it `is_declared`.
pub fn feeding(
    guard: Builder<Http>,
    length: usize,
    pause: Duration,
    is_declared: bool,
) -> (Site, Feeds) {
    let feeds = Feeds::default();
    let of_site = feeds.clone();
    let site = Site::new(guard, move |_, _| {
        let declared = [("content-length", &*length.to_string())];
        response(200, &declared[..is_declared.into()], of_site.body(length, 64 * KIB, pause))
    });
    (site, feeds)
}

pub async fn download(site: &Site, path: &str, rate: Option<usize>) -> Result<usize, String> {
    drain(site.open(request(path, &[])).await.into_body(), rate).await
}

fn hanging_after(first: &'static str) -> Body {
    Body::from_stream(stream::iter([Ok::<_, String>(first)]).chain(stream::pending()))
}

#[tokio::test(start_paused = true)]
async fn callers_follow_a_slow_body_from_its_beginning_as_it_arrives() {
    for headers in [&[][..], &[("content-length", "5")], &[("vary", "accept-encoding")]] {
        let site = Site::new(readme(), move |_, _| {
            response(200, headers, parts(secs(1), ["a", "b", "c", "d", "e"]))
        });
        let began = Instant::now();
        let caller = async |number| {
            let arrival = Duration::from_millis(20) * number;
            sleep(arrival).await;
            let mut body = site.open(request("/", &[])).await.into_body();
            assert_eq!(began.elapsed(), arrival.max(WORK));
            assert_eq!(next_data(&mut body).await, "a");
            assert_eq!(began.elapsed(), arrival.max(WORK + secs(1)));
            Got::read(Response::new(body)).await.body
        };
        assert_eq!(join_all((0..100).map(caller)).await, ["bcde"; 100]);
        assert_eq!((site.get().await.cache_status().as_str(), site.calls()), ("hit", 1));
    }
}

#[tokio::test(start_paused = true)]
async fn followers_get_nothing_that_is_the_leaders_alone() {
    let headers = [
        ("cache-control", "public, max-age=60, no-cache=\"Set-Cookie\", private=\"x-sum\""),
        ("set-cookie", "id=1"),
        ("x-request-id", "1"),
    ];
    for pause in [ZERO, WORK] {
        let site = Site::new(readme(), move |_, _| {
            response(200, &headers, parts(pause, ["a", "trailers"]))
        });
        let mut got = site.crowd(3).await;
        got.push(site.get().await);
        let seen = |got: &Got| {
            (
                got.header("set-cookie") + &got.header("x-request-id"),
                got.trailers.as_ref().unwrap().len(),
            )
        };
        assert_eq!((seen(&got[0]), site.calls()), (("id=11".to_owned(), 2), 1));
        assert!(got[1..].iter().all(|got| seen(got) == (String::new(), 0) && got.body == "a"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_balancers_word_alone_does_not_share_a_page_that_sets_a_cookie() {
    let site = Site::versions(
        readme(),
        200,
        &[("cache-control", "no-cache=\"set-cookie\""), ("set-cookie", "id=1")],
    );
    assert_eq!(bodies(&site.crowd(2).await), ["v1", "v2"]);
}

#[tokio::test(start_paused = true)]
async fn a_stored_response_is_dated_when_it_arrives() {
    let site = Site::versions(readme(), 200, &[]);
    let earliest = date(0);
    site.get().await;
    let (latest, hit) = (date(0), site.get().await.header("date"));
    let [earliest, hit, latest] =
        [earliest, hit, latest].map(|it| httpdate::parse_http_date(&it).unwrap());
    assert!(earliest <= hit && hit <= latest);
}

#[tokio::test(start_paused = true)]
async fn each_variant_of_a_slow_body_has_one_call() {
    let site = Site::new(readme().public(), |_, request| {
        let language = text(&request.headers, "accept-language");
        response(200, &[("vary", "accept-language")], slow_body(secs(2), language))
    });
    let languages = ["de", "fr", "de", "fr", "de"];
    let got = site.all(languages.map(|it| request("/", &[("accept-language", it)]))).await;
    assert_eq!(bodies(&got), languages);
    assert_eq!(site.calls(), 3, "the first call had no language");
}

#[tokio::test(start_paused = true)]
async fn head_conditionals_and_ranges_are_answered_from_a_body_in_progress() {
    let headers = [("content-length", "6"), ("etag", "\"1\"")];
    let site = Site::new(readme(), move |_, _| {
        response(200, &headers, parts(secs(1), ["ab", "cd", "ef"]))
    });
    let began = Instant::now();
    let ask = async |line, headers| {
        let got = site.send(line, headers).await;
        (got.status, got.body, began.elapsed() - WORK)
    };
    let got = tokio::join!(
        biased;
        ask("HEAD /", &[][..]),
        ask("/", &[("if-none-match", "\"1\"")][..]),
        ask("/", &[("range", "bytes=1-2")][..]),
        ask("/", &[][..]),
    );
    let expect = |status, body: &str, after| (status, body.to_owned(), secs(after));
    assert_eq!(
        got,
        (expect(200, "", 0), expect(304, "", 0), expect(206, "bc", 2), expect(200, "abcdef", 3))
    );
    assert_eq!(site.calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_range_of_a_body_of_unknown_length_waits_for_its_end() {
    let site = Site::new(readme(), |_, _| response(200, &[], parts(secs(1), ["ab", "cd"])));
    let got = site.all([0, 1].map(|_| request("/", &[("range", "bytes=-3")]))).await;
    assert_eq!((bodies(&got), site.calls()), (vec!["bcd"; 2], 1));
}

#[tokio::test(start_paused = true)]
async fn a_range_of_a_large_body_goes_to_the_origin_as_a_range() {
    for (declared, most_read) in [(&[("content-length", "1073741824")][..], 0), (&[], 10 * MIB)] {
        let feeds = Feeds::default();
        let of_site = feeds.clone();
        let site =
            Site::new(readme(), move |_, request| match request.headers.contains_key("range") {
                true => response(206, &[], "the end"),
                false => response(200, declared, of_site.body(1 << 30, 64 * KIB, WORK / 100)),
            });
        for (ranges, calls) in [(3, 4), (3, 7)] {
            let got = site.all((0..ranges).map(|_| request("/", &[("range", "bytes=-7")]))).await;
            assert_eq!((bodies(&got), site.calls()), (vec!["the end"; 3], calls));
        }
        assert!(feeds.sent() <= most_read && feeds.open() == 0, "{} bytes", feeds.sent());
        join_all((0..5).map(|_| site.open(request("/", &[])))).await;
        assert_eq!(site.calls(), 8, "requests for the whole still collapse");
    }
}

#[tokio::test(start_paused = true)]
async fn each_crowd_for_a_large_body_shares_one_call() {
    for (is_declared, pause) in [(false, ZERO), (true, ZERO), (false, WORK / 10), (true, WORK / 10)]
    {
        let (site, _) = feeding(readme(), 20 * MIB, pause, is_declared);
        for calls in [1, 2] {
            let got = join_all((0..20).map(|_| download(&site, "/", None))).await;
            assert_eq!((got, site.calls()), (vec![Ok(20 * MIB); 20], calls));
        }
        assert!(site.guard.stats().bytes.unwrap() < 4 * KIB);
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_comes_past_max_body_starts_the_next_crowd() {
    let (site, _) = feeding(readme().max_body(MIB), 3 * MIB, WORK, true);
    let caller = async |after| {
        sleep(secs(after)).await;
        download(&site, "/", None).await
    };
    assert_eq!((join_all([0, 1, 2, 3].map(caller)).await, site.calls()), (vec![Ok(3 * MIB); 4], 2));
}

#[tokio::test(start_paused = true)]
async fn readers_that_stall_or_trickle_are_cut_after_ten_seconds() {
    let (site, _) = feeding(readme(), 30 * MIB, ZERO, false);
    let began = Instant::now();
    let stall = async |chunks| {
        let mut body = site.open(request("/", &[])).await.into_body();
        for _ in 0..chunks {
            next_data(&mut body).await;
        }
        body
    };
    let fast = async { (download(&site, "/", None).await, began.elapsed()) };
    let (stalled, trickled, (fast, took)) = tokio::join!(
        join_all([0, 20, 40, 60].map(stall)),
        download(&site, "/", Some(20 * KIB)),
        fast
    );
    assert_eq!((fast, took.as_secs(), site.calls()), (Ok(30 * MIB), 10, 1));
    assert!(trickled.unwrap_err().contains("stalled"));
    for body in stalled {
        assert!(drain(body, None).await.unwrap_err().contains("stalled"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_that_keeps_going_is_not_cut() {
    let (site, _) = feeding(readme(), 20 * MIB, ZERO, false);
    let got = join_all([None, Some(100 * KIB)].map(|rate| download(&site, "/", rate))).await;
    assert_eq!((got, site.calls()), (vec![Ok(20 * MIB); 2], 1));
}

#[tokio::test(start_paused = true)]
async fn a_lone_reader_is_never_cut() {
    for is_declared in [false, true] {
        let (site, feeds) = feeding(readme(), 20 * MIB, ZERO, is_declared);
        let body = site.open(request("/", &[])).await.into_body();
        sleep(secs(3600)).await;
        assert!(feeds.sent() < 9 * MIB);
        assert_eq!(drain(body, None).await, Ok(20 * MIB));
    }
}

#[tokio::test(start_paused = true)]
async fn nobody_gets_a_long_replay_of_an_endless_feed() {
    let feeds = Feeds::default();
    let of_site = feeds.clone();
    let site =
        Site::new(readme(), move |_, _| response(200, &[], of_site.body(usize::MAX, 1, WORK)));
    let listener = async |second| {
        sleep(secs(second)).await;
        let mut body = site.open(request("/", &[])).await.into_body();
        let mut replayed = 0;
        while let Ok(data) = timeout(ZERO, next_data(&mut body)).await {
            assert_eq!(data, bytes_at(replayed, 1));
            replayed += 1;
        }
        for at in replayed..replayed + 400 {
            assert_eq!(next_data(&mut body).await, bytes_at(at, 1));
        }
        replayed
    };
    let longest = join_all((0..120).map(listener)).await.into_iter().max().unwrap();
    assert!((40..=50).contains(&longest), "{longest} chunks");
    assert!((20..=24).contains(&site.calls()), "{} calls", site.calls());
    sleep(secs(1)).await;
    assert_eq!(feeds.open(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_outlasts_stream_after_is_stored_under_steady_traffic() {
    let (site, _) = feeding(readme(), 20 * 64 * KIB, secs(1), false);
    let caller = async |second| {
        sleep(secs(second)).await;
        download(&site, "/", None).await
    };
    assert_eq!(join_all((0..50).map(caller)).await, vec![Ok(20 * 64 * KIB); 50]);
    assert_eq!(site.calls(), 4);
}

#[tokio::test(start_paused = true)]
async fn nobody_follows_a_body_that_a_purge_has_covered() {
    for is_by_tag in [false, true] {
        let site = Site::new(readme(), |call, _| {
            let mut response = response(200, &[], slow_body(secs(2), format!("v{call}")));
            response.extensions_mut().insert(Tags::new(["tea"]));
            response
        });
        let before = site.start(request("/", &[]));
        sleep(secs(1)).await;
        match is_by_tag {
            true => site.guard.invalidate_tag("tea").await.unwrap(),
            false => site.guard.invalidate_path("/").await.unwrap(),
        }
        assert_eq!(bodies(&site.crowd(3).await), ["v2"; 3]);
        assert_eq!([before.await.unwrap().body, site.get().await.body], ["v1", "v2"]);
    }
}

#[tokio::test(start_paused = true)]
async fn stale_stands_in_for_a_refresh_whose_body_hangs_or_breaks() {
    let troubles: [fn() -> Body; 3] =
        [|| hanging_after(""), || hanging_after("ne"), || parts(WORK, ["ne", "error"])];
    for (trouble, window) in troubles.into_iter().flat_map(|it| [(it, ZERO), (it, secs(30))]) {
        let guard = usual().stale_while_revalidate(window).stale_if_error(secs(3600));
        let site = Site::new(guard, move |call, _| {
            response(200, &[], if call == 1 { "old".into() } else { trouble() })
        });
        site.get().await;
        sleep(secs(61)).await;
        let caller = async |number| {
            sleep(WORK * number).await;
            timeout(secs(1), site.get()).await.map(|got| got.body)
        };
        let got = join_all((0..1200).map(caller)).await;
        assert_eq!(got.iter().filter(|it| it.as_deref() == Ok("old")).count(), 1200);
        assert!(site.calls() < 40, "{} calls", site.calls());
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_hangs_keeps_its_key_out_for_under_a_second() {
    for headers in [&[][..], &[("content-length", "5")]] {
        let site = Site::new(readme(), move |call, _| {
            response(200, headers, if call == 1 { hanging_after("wh") } else { "whole".into() })
        });
        let caller = async |number| {
            sleep(WORK / 10 * number).await;
            timeout(3 * WORK, site.get()).await.is_err()
        };
        let last_lost =
            join_all((0..200).map(caller)).await.into_iter().rposition(|is_lost| is_lost);
        assert!(last_lost < Some(80) && site.calls() == 2, "{last_lost:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_whose_bodies_all_hang_has_few_calls_open() {
    for is_declared in [false, true] {
        let (site, feeds) = feeding(readme(), KIB, secs(9999), is_declared);
        let caller = async |number| {
            sleep(WORK * number).await;
            assert!(timeout(3 * WORK, site.get()).await.ok().is_none_or(|got| got.status == 502));
        };
        join_all((0..3000).map(caller)).await;
        assert!(feeds.most_open() <= 4, "{} calls open", feeds.most_open());
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_body_is_stored_though_every_caller_gives_up() {
    let (site, _) = feeding(readme(), 3 * 64 * KIB, secs(1), false);
    assert!(timeout(3 * WORK, site.get()).await.is_err());
    sleep(secs(3)).await;
    assert_eq!((site.get().await.cache_status().as_str(), site.calls()), ("hit", 1));
}

#[tokio::test(start_paused = true)]
async fn a_call_holds_its_permit_until_its_body_ends() {
    let kinds: [(Headers, Headers, usize, usize); 5] = [
        (&[], &[], MIB, 2),
        (&[], &[], 9 * MIB, 2),
        (&[], &[("cache-control", "private")], MIB, 2),
        (&[("cookie", "session=1")], &[], MIB, 2),
        (&[], &[("content-type", "text/event-stream")], 9 * MIB, 10),
    ];
    for (asked, answered, length, most_open) in kinds {
        let budget =
            OriginBudget::builder().max_concurrent(2).max_wait(secs(999)).count_bypassed().build();
        let feeds = Feeds::default();
        let of_site = feeds.clone();
        let site = Site::new(readme().budget(budget), move |_, _| {
            response(200, answered, of_site.body(length, 64 * KIB, WORK))
        });
        let export = async |number: usize| {
            drain(site.open(request(&format!("/{}", number % 9), asked)).await.into_body(), None)
                .await
        };
        assert_eq!(join_all((0..10).map(export)).await, vec![Ok(length); 10]);
        assert_eq!(feeds.most_open(), most_open, "{asked:?} {answered:?} {length}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stalled_reader_gives_its_permit_up_and_keeps_its_body() {
    let budget = OriginBudget::builder().max_concurrent(1).max_wait(secs(11)).build();
    let (site, _) = feeding(readme().budget(budget), 20 * MIB, ZERO, false);
    let stalled = site.open(request("/a", &[])).await.into_body();
    assert_eq!(download(&site, "/b", None).await, Ok(20 * MIB));
    assert_eq!(drain(stalled, None).await, Ok(20 * MIB));
}

#[tokio::test(start_paused = true)]
async fn a_body_that_hangs_lets_its_followers_and_its_permit_go() {
    for headers in [&[][..], &[("content-length", "5")]] {
        let budget = OriginBudget::builder().max_concurrent(2).build();
        let site = Site::new(readme().budget(budget), move |call, _| {
            response(200, headers, if call == 1 { hanging_after("wh") } else { "whole".into() })
        });
        let [leader, follower] = [0, 1].map(|_| site.start(request("/", &[])));
        sleep(secs(6)).await;
        assert_eq!(site.get().await.body, "whole");
        assert_eq!(timeout(secs(25), follower).await.unwrap().unwrap().body, "broken");
        sleep(secs(30)).await;
        let began = Instant::now();
        site.all(["/a", "/b"].map(|path| request(path, &[]))).await;
        assert!(began.elapsed() == WORK && !leader.is_finished());
    }
}

#[tokio::test(start_paused = true)]
async fn a_hung_body_that_all_have_left_gives_way() {
    let budget = OriginBudget::builder().max_concurrent(1).build();
    let site = Site::new(readme().budget(budget), |call, _| {
        response(
            200,
            &[("content-length", "5")],
            if call == 1 { hanging_after("wh") } else { "whole".into() },
        )
    });
    assert!(timeout(secs(1), site.get()).await.is_err());
    assert_eq!(timeout(secs(1), site.send("/other", &[])).await.unwrap().body, "whole");
}

#[tokio::test(start_paused = true)]
async fn a_page_goes_with_the_slow_body_that_it_was_built_from() {
    let source = Arc::new(Site::new(readme(), |call, _| {
        response(200, &[("cache-groups", "\"tea\"")], slow_body(WORK, format!("v{call}")))
    }));
    // Each page reads the one before it only once its own head has gone out, and then takes a while.
    let page_of = |source: Arc<Site>| {
        Arc::new(Site::new(readme(), move |_, _| {
            let source = source.clone();
            let read = stream::once(async move {
                sleep(WORK).await;
                Ok::<_, String>(source.get().await.body)
            });
            let end = stream::once(sleep(secs(2))).map(|()| Ok(String::new()));
            response(200, &[], Body::from_stream(read.chain(end)))
        }))
    };
    let page = page_of(source.clone());
    let outer = page_of(page.clone());
    assert_eq!(outer.get().await.body, "v1");
    source.guard.invalidate_tag("tea").await.unwrap();
    assert_eq!(outer.get().await.body, "v2");

    source.guard.invalidate_tag("tea").await.unwrap();
    let before = page.start(request("/", &[]));
    sleep(secs(1)).await;
    source.guard.invalidate_tag("tea").await.unwrap();
    assert_eq!([page.get().await.body, before.await.unwrap().body], ["v4", "v3"]);
}
