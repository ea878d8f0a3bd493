//! What invalidation costs, and what it does to hits meanwhile.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::Empty;
use tokio::task::yield_now;
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{InvalidateError, StampedeGuard, StampedeGuardLayer};

use crate::harness::{Contender, Race};
use crate::peers::{TTL, guard_layer};
use crate::workload::{Keys, Origin, Workload};

pub fn races() -> Vec<Race> {
    let paths = || vec![one_path("of 1,000", 1000), one_path("of 1,000,000", 1_000_000)];
    vec![Race::new("Invalidating one path", paths).warmed_by(100)]
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap()
}

fn products(keys: u64) -> Workload {
    Workload { keys: Keys::Zipf(keys), body: 100, ..Workload::USUAL }
}

/// A guard that holds `/products/0` and so on.
fn filled(keys: u64) -> (StampedeGuardLayer, StampedeGuard<Origin>) {
    let layer = guard_layer(products(keys));
    let mut service = layer.layer(Origin(products(keys)));
    runtime().block_on(async {
        for key in 0..keys {
            products(keys).send::<_, Empty<Bytes>, _>(&mut service, key).await;
        }
    });
    (layer, service)
}

fn one_path(name: &'static str, keys: u64) -> Contender {
    let (layer, service) = filled(keys);
    let operation = async move |service: &mut _, number| {
        let key = number * 7919 % keys;
        let began = Instant::now();
        layer.invalidate_path(format!("/products/{key}")).await.unwrap();
        let took = began.elapsed();
        products(keys).send::<_, Empty<Bytes>, _>(service, key).await;
        took
    };
    Contender::timing_itself(name, service, operation).calling_origin()
}

pub fn stalls() {
    println!(
        "\nHits during a large purge, on its thread and on another: the 99.9th percentile and the longest gap"
    );

    let (layer, service) = filled(1_000_000);
    let elsewhere = || {
        let request = http::Request::get("/featured").body(Empty::<Bytes>::new()).unwrap();
        service.clone().oneshot(request)
    };
    report("1,000,000 by prefix", 1e6, layer.invalidate_prefix("/products/"), elsewhere);
    assert_eq!(layer.stats().entries, 1);

    let layer = StampedeGuardLayer::keyed(|key: &u32| Some(*key))
        .tags(|key, ()| (*key > 0).then_some("all"))
        .ttl(TTL)
        .capacity(11_000_000)
        .build();
    let service = layer.layer(service_fn(async |_| Ok::<_, Infallible>(())));
    runtime().block_on(async {
        for key in 1..=10_000_000 {
            service.clone().oneshot(key).await.unwrap();
        }
    });
    report("10,000,000 by tag", 1e7, layer.invalidate_tag("all"), || service.clone().oneshot(0));
    assert_eq!(layer.stats().entries, 1);
}

fn report<F: Future>(
    name: &str,
    entries: f64,
    purge: impl IntoFuture<Output = Result<(), InvalidateError>, IntoFuture: Send + 'static>,
    request: impl Fn() -> F + Sync,
) {
    let here = runtime();
    here.block_on(request());
    let (began, purge) = (Instant::now(), here.spawn(purge.into_future()));
    let gaps = async || {
        let (mut gaps, mut last) = (Vec::<Duration>::new(), Instant::now());
        while !purge.is_finished() {
            request().await;
            yield_now().await;
            let now = Instant::now();
            gaps.push(now - std::mem::replace(&mut last, now));
        }
        let each = began.elapsed().div_f64(entries);
        gaps.sort_unstable();
        (each, format!("{:.1?}, {:.1?}", gaps[gaps.len() * 999 / 1000], gaps[gaps.len() - 1]))
    };
    let ((each, beside), (_, apart)) = std::thread::scope(|scope| {
        let other = scope.spawn(|| runtime().block_on(gaps()));
        (here.block_on(gaps()), other.join().unwrap())
    });
    println!("  {name:<22}{each:>9.1?} an entry    its thread: {beside}    another: {apart}");
}
