//! The HTTP races.

use axum::Router;
use bytes::Bytes;
use http_body_util::Empty;
use tower::Layer;
use tower_stampede::StampedeGuardLayer;

use crate::harness::{Contender, Race};
use crate::herd::{Broadcast, Gate, release};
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
    let misses = |kind, body| {
        move || {
            [floor, guard, http_cache, hitbox]
                .map(|make| make(Workload { kind, body, ..MISSES }).calling_origin())
                .into()
        }
    };
    let bypass = Workload { kind: Kind::Bypass, ..USUAL };
    let herd = || {
        let gate = Gate::new(MISSES);
        vec![
            release("floor", Broadcast::new(gate.clone()), gate.clone()),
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
        Race::new("HTTP hit for one user", private),
        Race::new("HTTP 304 from the store", pair(Kind::Conditional)),
        Race::new("HTTP stale hit", pair(Kind::Stale)),
        Race::new("HTTP stale hit", pair(Kind::Stale)).on_threads(2),
        Race::new("HTTP bypass", move || vec![floor(bypass), guard(bypass).calling_origin()]),
        Race::new("HTTP miss, store full", misses(Kind::Plain, 1024)).warmed_by(100_000),
        Race::new("HTTP miss, store full", misses(Kind::Plain, 1024))
            .warmed_by(100_000)
            .on_threads(2),
        Race::new("HTTP miss, 100 B, store full", misses(Kind::Plain, 100)).warmed_by(100_000),
        Race::new("HTTP miss, rendered, store full", misses(Kind::Rendered, 1024))
            .warmed_by(100_000),
        Race::new("HTTP miss, 4 MiB rendered, store full", misses(Kind::Rendered, 4 << 20))
            .warmed_by(100),
        Race::new("Releasing 10,000 HTTP waiters", herd).warmed_by(1),
    ]
}

/// The request has credentials, which would otherwise make it bypass.
fn private() -> Vec<Contender> {
    let workload = Workload { kind: Kind::Bypass, ..USUAL };
    let server = guard_layer(workload)
        .derive()
        .private()
        .key_on_cookie("session")
        .build()
        .layer(Origin(workload));
    let client = StampedeGuardLayer::http_client().ttl(TTL).build().layer(Origin(workload));
    vec![
        floor(workload),
        contender::<_, Empty<Bytes>, _>("private()", workload, server),
        contender::<_, Empty<Bytes>, _>("http_client()", workload, client),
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
