//! What the guard allocates and what it holds, as the allocator counts it.

#[path = "support/rig.rs"]
#[expect(dead_code)]
mod rig;

use std::convert::Infallible;
use std::pin::pin;

use allocation_counter::{AllocationInfo, measure};
use axum::body::Body;
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::{HeaderValue, Request, Response};
use http_body_util::{BodyExt, Empty, Full};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_stampede::StampedeGuardLayer;

use crate::rig::*;

const BUDGET: usize = 4 << 20;

/// Counts what `work` allocates, tasks and all.
fn run(work: impl Future<Output = ()>) -> AllocationInfo {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    measure(|| runtime.block_on(work))
}

fn assert_within_budget(info: AllocationInfo) {
    assert!(info.bytes_max <= BUDGET as u64, "{} bytes at the peak", info.bytes_max);
}

fn distinct_keys(protocol: Protocol, keys: u32, answer: fn() -> Answer) -> AllocationInfo {
    run(async {
        let origin = Origin::new(move |_, _| std::future::ready(answer()));
        let guard = protocol.guard(Options { bytes: BUDGET, ..Options::default() }, &origin);
        for key in 0..keys {
            assert_eq!(get(&guard, key).await.is_ok(), answer().is_ok());
        }
    })
}

async fn a_million_unshareable_keys_stay_in_budget(protocol: Protocol) {
    let count = move || distinct_keys(protocol, 1_000_000, || Ok(PRIVATE.to_owned()));
    assert_within_budget(std::thread::spawn(count).join().unwrap());
}

async fn a_million_failing_keys_leave_nothing_behind(protocol: Protocol) {
    let count = move || distinct_keys(protocol, 1_000_000, || Err("down".into()));
    assert!(std::thread::spawn(count).join().unwrap().bytes_max < 64 << 10);
}

for_every_protocol!(
    a_million_unshareable_keys_stay_in_budget,
    a_million_failing_keys_leave_nothing_behind
);

#[test]
fn tagged_entries_use_the_budget_and_stay_in_it() {
    for protocol in PROTOCOLS {
        for answer in [|| Ok(String::new()), || Ok("x".repeat(10_000))] {
            let info = distinct_keys(protocol, 30_000, answer);
            assert_within_budget(info);
            assert!(info.bytes_max > BUDGET as u64 / 2, "{protocol:?} holds {}", info.bytes_max);
        }
    }
}

#[test]
fn stored_bytes_pin_no_read_buffer() {
    let origin = service_fn(async |request: Request<Empty<Bytes>>| {
        let buffer = Bytes::from(vec![b'x'; 1 << 20]);
        let value = HeaderValue::from_maybe_shared(buffer.slice(..10)).unwrap();
        // In turn, the body shares the buffer and is its only owner.
        let is_shared = request.uri().path().len().is_multiple_of(2);
        let value = if is_shared { value } else { HeaderValue::from_static("1") };
        Response::builder().header("etag", value).body(Full::new(buffer.slice(10..20)))
    });
    assert_within_budget(run(async {
        let guard = StampedeGuardLayer::http().ttl(secs(60)).build().layer(origin);
        for key in 0..50 {
            guard
                .clone()
                .oneshot(Request::get(format!("/{key}")).body(Empty::new()).unwrap())
                .await
                .unwrap();
        }
    }));
}

#[test]
fn a_body_that_a_handler_made_is_stored_without_a_copy() {
    let origin = service_fn(async |_| {
        Ok::<_, Infallible>(Response::new(Full::<Bytes>::from(vec![1; 1 << 20])))
    });
    let info = run(async {
        let guard = StampedeGuardLayer::http().ttl(secs(60)).build();
        guard.layer(origin).oneshot(Request::new(String::new())).await.unwrap();
        assert_eq!(guard.stats().entries, 1);
    });
    assert!(info.bytes_total < 3 << 19, "{} bytes", info.bytes_total);
}

/// Reads `chunks` chunks of 16 KiB from each of `clients` endless responses at once.
fn endless_bodies(clients: usize, chunks: usize) -> AllocationInfo {
    let origin = service_fn(async |_: Request<Body>| {
        let chunk = |()| after(ms(1), Ok::<_, Infallible>(vec![0; 16 << 10]));
        Ok::<_, Infallible>(Response::new(Body::from_stream(stream::repeat(()).then(chunk))))
    });
    run(async {
        let guard =
            StampedeGuardLayer::http().ttl(secs(60)).capacity(BUDGET / 2).build().layer(origin);
        let client = async |key| {
            let request = Request::get(format!("/{key}")).body(Body::empty()).unwrap();
            let mut body = pin!(guard.clone().oneshot(request).await.unwrap().into_body());
            for _ in 0..chunks {
                body.frame().await.unwrap().unwrap();
            }
        };
        futures_util::future::join_all((0..clients).map(client)).await;
    })
}

#[test]
fn an_endless_body_passes_in_flat_memory() {
    assert_within_budget(endless_bodies(1, 10_000));
}

#[test]
fn bodies_being_buffered_share_the_budget() {
    assert_within_budget(endless_bodies(60, 100));
}

/// The allocations of 100 calls that are each ready at once, after a first.
fn allocations<S: Service<R, Error: std::fmt::Debug>, R>(
    mut service: S,
    request: impl Fn() -> R,
) -> u64 {
    let mut count = 0;
    run(async {
        service.ready().await.unwrap().call(request()).await.unwrap();
        tokio::time::advance(secs(12)).await;
        let call = |_| drop(service.call(request()).now_or_never().unwrap().unwrap());
        count = measure(|| (0..100).for_each(call)).count_total;
    });
    count
}

#[test]
fn a_keyed_hit_allocates_nothing() {
    let layer = StampedeGuardLayer::keyed(|key: &u64| Some(*key)).ttl(secs(60)).build();
    assert_eq!(
        allocations(layer.layer(service_fn(async |key| Ok::<u64, Infallible>(key))), || 7),
        0
    );
}

#[test]
fn a_hit_by_a_borrowed_key_allocates_nothing() {
    let cache = tower_stampede::Cache::<String, u64>::builder().ttl(secs(60)).build();
    run(async {
        let get = || cache.get_with("ann", async || Ok::<u64, Infallible>(7));
        get().await.unwrap();
        assert_eq!(measure(|| assert_eq!(get().now_or_never(), Some(Ok(7)))).count_total, 0);
    });
}

#[test]
fn a_busy_stale_entry_allocates_only_to_ask_for_a_refresh() {
    let builder = StampedeGuardLayer::keyed(|key: &u64| Some(*key)).ttl(secs(60)).max_background(0);
    let mut service = builder.build().layer(service_fn(async |key| Ok::<u64, Infallible>(key)));
    run(async {
        service.call(7).await.unwrap();
        tokio::time::advance(secs(99)).await;
        let mut asks = 0;
        for _ in 0..100 {
            let hit = measure(|| _ = service.call(7).now_or_never().unwrap().unwrap());
            asks += u32::from(hit.count_total > 0);
            tokio::time::advance(ms(1) / 10).await;
        }
        assert_eq!(asks, 10);
    });
}

#[test]
fn an_http_hit_or_bypass_allocates_no_more_than_a_bare_service() {
    let with_headers = |headers: &[(&'static str, &'static str)]| {
        let pairs = headers.iter().map(|(name, value)| {
            (http::HeaderName::from_static(name), HeaderValue::from_static(value))
        });
        pairs.collect::<http::HeaderMap>()
    };
    for (fourth, fifth) in
        [("content-language", "accept-language"), ("vary", "accept-language"), ("vary", "cookie")]
    {
        let origin = service_fn(move |_| {
            let mut response = Response::new(Full::new(Bytes::from_static(&[0; 1024])));
            *response.headers_mut() = with_headers(&[
                ("content-type", "text/html"),
                ("etag", "\"1\""),
                ("server", "x"),
                (fourth, "user-agent"),
            ]);
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let request = || {
            let mut request = Request::new(Empty::<Bytes>::new());
            *request.headers_mut() = with_headers(&[
                ("host", "a"),
                ("accept", "*/*"),
                ("user-agent", "b"),
                ("referer", "c"),
                (fifth, "d"),
            ]);
            request
        };
        let guard = StampedeGuardLayer::http().ttl(secs(60)).build().layer(origin);
        let (guarded, bare) = (allocations(guard, request), allocations(origin, request));
        // The one-time advice on cookies makes a few.
        assert!(guarded < bare + 10, "{guarded} against {bare} with {fourth} and {fifth}");
    }
}

#[test]
fn ten_thousand_schedules_are_cheap() {
    let info = run(async {
        let origin = Origin::versions(ms(1));
        let (rig, guard) = Protocol::Keyed.set_up(Options::default(), &origin);
        let _schedules: Vec<_> = (0..10_000).map(|key| rig.keep_warm(&guard, key)).collect();
        tokio::time::sleep(secs(100)).await;
        assert_eq!(origin.calls(), 20_000);
    });
    println!("{} bytes a schedule, with its entry", info.bytes_max / 10_000);
    assert!(info.bytes_max < 10_000 * 3000);
}
