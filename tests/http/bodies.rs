//! Bodies that are slow, endless, broken, large or unread.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::time::{Instant, sleep};

use crate::site::*;

/// A body of unknown length. Each part comes after `pause`; `error`, `panic` and `trailers` are
/// what they say.
pub fn parts(
    pause: Duration,
    parts: impl IntoIterator<Item = &'static str, IntoIter: Send + 'static>,
) -> Body {
    Body::new(StreamBody::new(stream::iter(parts).then(move |part| async move {
        if !pause.is_zero() {
            sleep(pause).await;
        }
        let trailers = [("x-sum", "7"), ("server-timing", "db;dur=1")];
        match part {
            "error" => Err("a scripted error"),
            "panic" => panic!("a scripted panic"),
            "trailers" => Ok(Frame::trailers(response(200, &trailers, ()).headers().clone())),
            data => Ok(Frame::data(Bytes::from(data))),
        }
    })))
}

pub async fn next_data(body: &mut Body) -> Bytes {
    body.frame().await.unwrap().unwrap().into_data().unwrap()
}

#[tokio::test(start_paused = true)]
async fn trailers_are_kept_and_never_become_headers() {
    let site =
        Site::new(usual(), |_, _| response(200, &[], parts(WORK, ["a", "", "b", "trailers"])));
    let mut got = site.crowd(2).await;
    got.push(site.get().await);
    assert_eq!((bodies(&got), site.calls()), (vec!["ab"; 3], 1));
    assert_eq!(
        got.iter().map(|got| got.trailers.as_ref().map(HeaderMap::len)).collect::<Vec<_>>(),
        [Some(2), Some(1), Some(1)]
    );
    assert!(got.iter().all(
        |got| got.trailers.as_ref().unwrap()["x-sum"] == "7" && got.header("x-sum").is_empty()
    ));
}

#[tokio::test(start_paused = true)]
async fn a_broken_body_is_never_stored_or_shown_as_complete() {
    // Nobody has begun to follow a body that breaks at once, so a waiter tries again.
    for (pause, waiters) in [(Duration::ZERO, "whole"), (WORK, "broken")] {
        let site = Site::new(usual(), move |call, _| {
            response(200, &[], parts(pause, ["wh", if call == 1 { "error" } else { "ole" }]))
        });
        assert_eq!(bodies(&site.crowd(4).await), ["broken", waiters, waiters, waiters]);
        assert_eq!((site.get().await.body.as_str(), site.calls()), ("whole", 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_shorter_than_its_content_length_is_broken() {
    let site =
        Site::new(usual(), |_, _| response(200, &[("content-length", "5")], parts(WORK, ["wh"])));
    assert_eq!(bodies(&site.crowd(4).await), ["broken"; 4]);
    tokio::time::sleep(secs(1)).await;
    assert_eq!(site.get().await.cache_status(), "fwd=miss");
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_body_resumes_in_its_reader() {
    let site = Site::new(usual(), |call, _| {
        response(200, &[], parts(WORK, ["wh", if call == 1 { "panic" } else { "ole" }]))
    });
    let (leader, waiter) = (site.start(request("/", &[])), site.start(request("/", &[])));
    assert!(leader.await.unwrap_err().is_panic());
    assert_eq!([waiter.await.unwrap().body, site.get().await.body], ["broken", "whole"]);
}

#[tokio::test(start_paused = true)]
async fn an_endless_body_flows_and_is_not_cut() {
    for (media_type, first_wait, calls) in
        [("text/event-stream", WORK, 4), ("application/x-ndjson", Duration::ZERO, 2)]
    {
        let site = Site::new(usual(), move |_, _| {
            response(200, &[("content-type", media_type)], parts(WORK, std::iter::repeat("tick")))
        });
        let listen = async || {
            let began = Instant::now();
            let mut body = site.open(request("/", &[])).await.into_body();
            next_data(&mut body).await;
            let first = began.elapsed();
            for _ in 0..1000 {
                assert_eq!(next_data(&mut body).await, "tick");
            }
            first
        };
        assert_eq!(tokio::join!(biased; listen(), listen()), (2 * WORK, 2 * WORK + first_wait));
        assert_eq!(tokio::join!(biased; listen(), listen()), (2 * WORK, 2 * WORK),);
        assert_eq!(site.calls(), calls);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_ends_with_its_client() {
    let open = Arc::new(());
    let weak = Arc::downgrade(&open);
    let site = Site::new(usual(), move |_, _| {
        let token = weak.upgrade();
        response(
            200,
            &[],
            parts(WORK, std::iter::repeat("tick").inspect(move |_| _ = token.clone())),
        )
    });
    for patience in [WORK, secs(2), secs(100)] {
        let body = site.open(request("/", &[])).await;
        sleep(patience).await;
        assert_eq!(Arc::strong_count(&open), 2);
        drop(body);
        // Until `stream_after` it may be a page that is worth finishing.
        sleep(secs(5).saturating_sub(patience) + WORK).await;
        assert_eq!(Arc::strong_count(&open), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_body_is_shared_and_stored() {
    let site = Site::new(usual(), |_, _| response(200, &[], parts(secs(1), ["a", "b"])));
    assert_eq!((bodies(&site.crowd(3).await), site.calls()), (vec!["ab"; 3], 1));
    assert_eq!(site.get().await.cache_status(), "hit");

    sleep(secs(61)).await;
    for _ in 0..4 {
        assert_eq!(
            site.get().await.cache_status(),
            "hit; detail=stale",
            "a slow refresh leaves the entry in place"
        );
        sleep(WORK * 6).await;
    }
    assert_eq!((site.get().await.cache_status().as_str(), site.calls()), ("hit", 2));
}

#[tokio::test(start_paused = true)]
async fn a_slow_body_of_known_length_keeps_its_waiters() {
    let site = Site::new(usual(), |_, _| {
        response(200, &[("content-length", "2")], parts(secs(5), ["a", "b"]))
    });
    assert_eq!((bodies(&site.crowd(3).await), site.calls()), (vec!["ab"; 3], 1));
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_reads_slowly_or_never_holds_nobody_back() {
    for reads in 0..3 {
        let site = Site::new(usual(), |_, _| response(200, &[], parts(WORK, ["a", "b", "c"])));
        let mut leader = site.open(request("/", &[])).await.into_body();
        for _ in 0..reads {
            next_data(&mut leader).await;
        }
        assert_eq!((bodies(&site.crowd(3).await), site.calls()), (vec!["abc"; 3], 1));
        assert_eq!(leader.collect().await.unwrap().to_bytes(), "abc"[reads..]);
    }
}

#[tokio::test(start_paused = true)]
async fn max_body_is_exact_and_larger_bodies_pass_whole() {
    for length in [&[][..], &[("content-length", "6")]] {
        for (limit, calls) in [(6, 1), (5, 2), (0, 2)] {
            let site = Site::new(usual().max_body(limit), move |_, _| {
                response(200, length, parts(WORK, ["ab", "cd", "ef", "trailers"]))
            });
            let mut got = site.crowd(3).await;
            got.push(site.get().await);
            assert_eq!((bodies(&got), site.calls()), (vec!["abcdef"; 4], calls));
            assert!(got.iter().all(|got| got.trailers.is_some()));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_always_ready_and_always_empty_does_not_hog_the_thread() {
    let site = Site::new(usual(), |_, _| {
        response(200, &[], parts(Duration::ZERO, std::iter::repeat_n("", 100_000).chain(["end"])))
    });
    let open = site.open(request("/", &[])).await;
    assert_eq!(
        text(open.headers(), "cache-status"),
        "stampede; fwd=miss",
        "the head came before the end"
    );
    assert_eq!(Got::read(open).await.body, "end");
}

#[tokio::test(start_paused = true)]
async fn a_failure_whose_body_hangs_keeps_nobody_waiting() {
    let site = Site::new(usual(), |_, _| {
        response(500, &[("content-length", "5")], parts(secs(999), ["later"]))
    });
    let began = Instant::now();
    let heads = futures_util::future::join_all((0..5).map(|_| site.open(request("/", &[])))).await;
    assert!(heads.iter().all(|head| head.status() == 500));
    assert_eq!((site.calls(), began.elapsed()), (2, 7 * WORK));
}

#[tokio::test(start_paused = true)]
async fn the_time_that_a_body_takes_is_spent_of_its_lifetime() {
    let site = Site::new(strict().stream_after(secs(9)), |call, _| {
        response(200, &[("cache-control", "max-age=10")], slow_body(secs(5), format!("v{call}")))
    });
    site.get().await;
    sleep(secs(4)).await;
    let got = site.get().await;
    assert_eq!([got.header("age"), got.body], ["9", "v1"]);
    sleep(secs(1)).await;
    assert_eq!(site.get().await.body, "v2");
}

#[tokio::test(start_paused = true)]
async fn nobody_waits_for_a_body_that_is_declared_too_large() {
    let site = Site::new(usual().max_body(3), |_, _| {
        response(200, &[("content-length", "4")], slow_body(secs(5), "page".into()))
    });
    let began = Instant::now();
    assert_eq!(bodies(&site.crowd(3).await), ["page"; 3]);
    assert_eq!(began.elapsed(), secs(5) + WORK);
}
