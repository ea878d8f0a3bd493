//! The HTTP races.

use std::time::Instant;

use axum::Router;
use bytes::Bytes;
use http_body_util::Empty;
use tower::Layer;
use tower_stampede::{Http, Invalidation, StampedeGuardLayer};

use crate::harness::{Contender, Race};
use crate::herd::{Gate, release};
use crate::peers::*;
use crate::workload::{Keys, Kind, Origin, Workload};

const USUAL: Workload = Workload::USUAL;
const MISSES: Workload = Workload { keys: Keys::Distinct, ..USUAL };

pub fn races() -> Vec<Race> {
    let all = |workload| {
        move || {
            [floor, guard, resilience, axum_cache, http_cache, hitbox]
                .map(|make| make(workload))
                .into()
        }
    };
    let pair = |kind| move || [floor, guard].map(|make| make(Workload { kind, ..USUAL })).into();
    let misses = |body| {
        move || {
            [floor, guard, http_cache, hitbox]
                .map(|make| make(Workload { body, ..MISSES }).calling_origin())
                .into()
        }
    };
    let bypass = Workload { kind: Kind::Bypass, ..USUAL };
    let herd = || {
        let gate = Gate::new(MISSES);
        vec![
            release("tower-stampede", guard_layer(MISSES).layer(gate.clone()), gate),
            hitbox_herd(MISSES),
        ]
    };
    vec![
        Race::new("HTTP hit", all(USUAL)),
        Race::new("HTTP hit", all(USUAL)).on_threads(2),
        Race::new(
            "HTTP hit, 3 headers, 100 B",
            all(Workload { kind: Kind::ThreeHeaders, body: 100, ..USUAL }),
        ),
        Race::new("HTTP hit, 20 parsed headers", all(Workload { kind: Kind::Browser, ..USUAL })),
        Race::new("HTTP hit, 4 MiB", all(Workload { body: 4 << 20, ..USUAL })).warmed_by(100),
        Race::new(
            "HTTP hit, 100,000 keys",
            all(Workload { keys: Keys::Uniform(100_000), ..USUAL }),
        )
        .warmed_by(100_000),
        Race::new(
            "HTTP hit, Zipf over 1,000,000 keys, 100 B",
            all(Workload { keys: Keys::Zipf(1_000_000), body: 100, ..USUAL }),
        )
        .warmed_by(1_000_000),
        Race::new("HTTP hit through an axum Router", routers),
        Race::new("HTTP hit with Vary", pair(Kind::Vary)),
        Race::new("HTTP 304 from the store", pair(Kind::Conditional)),
        Race::new("HTTP stale hit", pair(Kind::Stale)),
        Race::new("HTTP bypass", move || vec![floor(bypass), guard(bypass).calling_origin()]),
        Race::new("HTTP miss, store full", misses(1024)).warmed_by(100_000),
        Race::new("Releasing 10,000 HTTP waiters", herd).warmed_by(1),
        Race::new("Invalidating one path", purges).warmed_by(100),
    ]
}

fn routers() -> Vec<Contender> {
    let app = || {
        Router::new()
            .route("/products/{id}", axum::routing::get(async || Origin(USUAL).await))
            .with_state(())
    };
    let router = |name, app: Router| contender::<_, axum::body::Body, _>(name, USUAL, app);
    vec![
        router("floor", app()).calling_origin(),
        router("tower-stampede", app().layer(guard_layer(USUAL))),
        router(
            "axum-response-cache",
            app().layer(axum_response_cache::CacheLayer::with_lifespan(TTL)),
        ),
    ]
}

/// The cost must not grow with the store.
fn purges() -> Vec<Contender> {
    let among = |name, keys| {
        let workload = Workload { keys: Keys::Zipf(keys), body: 100, ..USUAL };
        let layer = guard_layer(workload);
        let mut service = layer.layer(Origin(workload));
        let fill = async {
            for key in 0..keys {
                workload.send::<_, Empty<Bytes>, _>(&mut service, key).await;
            }
        };
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(fill);
        let purge = |layer: &StampedeGuardLayer, key| -> Invalidation<Http> {
            layer.invalidate_path(format!("/products/{key}"))
        };
        let operation = async move |service: &mut _, number| {
            let key = number * 7919 % keys;
            let began = Instant::now();
            purge(&layer, key).await.unwrap();
            let took = began.elapsed();
            workload.send::<_, Empty<Bytes>, _>(service, key).await;
            took
        };
        Contender::timing_itself(name, service, operation).calling_origin()
    };
    vec![among("of 1,000", 1000), among("of 1,000,000", 1_000_000)]
}
