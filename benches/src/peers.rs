//! Each HTTP layer, set up as well as it can be for the job.

use std::time::Duration;

use bytes::Bytes;
use hitbox::concurrency::BroadcastConcurrencyManager;
use hitbox::policy::{ConcurrencyLimit, PolicyConfig};
use hitbox_http::extractors::Method;
use hitbox_http::extractors::path::PathExtractor;
use hitbox_http::predicates::{NeutralRequestPredicate, NeutralResponsePredicate};
use http::{Request, Response, Uri};
use http_body::Body;
use http_body_util::{Empty, Full};
use tower::{Layer, Service, ServiceExt};
use tower_http_cache::prelude::{CacheLayer, InMemoryBackend};
use tower_stampede::StampedeGuardLayer;

use crate::harness::Contender;
use crate::workload::{Keys, Kind, Origin, Workload};

pub const TTL: Duration = Duration::from_secs(3600);

/// Room for every key. Where they never repeat, for 110,000, or for 50 large ones.
fn entries(workload: Workload) -> usize {
    match workload.keys {
        Keys::Zipf(keys) => keys as usize * 11 / 10,
        _ if workload.body > 1 << 20 => 50,
        _ => 110_000,
    }
}

pub fn contender<S, In, Out>(name: &'static str, workload: Workload, service: S) -> Contender
where
    S: Service<Request<In>, Response = Response<Out>> + Clone + Sync + 'static,
    In: Default + 'static,
    Out: Body + 'static,
{
    Contender::new(name, service, async move |service: &mut S, number| {
        workload.send(service, number).await
    })
}

pub fn floor(workload: Workload) -> Contender {
    contender::<_, Empty<Bytes>, _>("floor", workload, Origin(workload)).calling_origin()
}

pub fn guard_layer(workload: Workload) -> StampedeGuardLayer {
    // An entry takes a little over 2 KB besides its body.
    let capacity = entries(workload) * (2650 + workload.body * 8 / 7);
    let builder = StampedeGuardLayer::http().ttl(TTL).capacity(capacity);
    // So that the entry stays stale.
    if workload.kind == Kind::Stale { builder.max_background(0) } else { builder }.build()
}

pub fn guard(workload: Workload) -> Contender {
    contender::<_, Empty<Bytes>, _>(
        "tower-stampede",
        workload,
        guard_layer(workload).layer(Origin(workload)),
    )
}

pub fn resilience(workload: Workload) -> Contender {
    let layer = tower_resilience_cache::CacheLayer::<Request<Empty<Bytes>>, Uri>::builder()
        .max_size(entries(workload))
        .ttl(TTL)
        .key_extractor(|request| request.uri().clone())
        .build()
        .unwrap();
    contender("tower-resilience", workload, layer.layer(Origin(workload)))
}

pub fn axum_cache(workload: Workload) -> Contender {
    let origin =
        ServiceExt::<Request<axum::body::Body>>::map_response(Origin(workload), |response| {
            response.map(axum::body::Body::new)
        });
    contender(
        "axum-response-cache",
        workload,
        axum_response_cache::CacheLayer::with_lifespan(TTL).layer(origin),
    )
}

pub fn http_cache(workload: Workload) -> Contender {
    // Its default passes large bodies through.
    let streaming =
        tower_http_cache::streaming::StreamingPolicy { enabled: false, ..Default::default() };
    let policy = tower_http_cache::policy::CachePolicy::default()
        .with_ttl(TTL)
        .with_streaming_policy(streaming);
    let layer =
        CacheLayer::builder(InMemoryBackend::new(entries(workload) as u64)).policy(policy).build();
    contender::<_, Empty<Bytes>, _>("tower-http-cache", workload, layer.layer(Origin(workload)))
}

/// A macro, since the type of hitbox's layer cannot be written.
macro_rules! hitbox_builder {
    ($workload:expr, $policy:expr) => {{
        let backend = hitbox_moka::MokaBackend::builder()
            .max_entries(entries($workload) as u64)
            .value_format(hitbox_backend::format::BincodeFormat)
            .build();
        let config = hitbox::Config::builder()
            .request_predicate(NeutralRequestPredicate::<Empty<Bytes>>::new())
            .response_predicate(NeutralResponsePredicate::<Full<Bytes>>::new())
            .extractor(Method::new().path("/products/{id}"))
            .policy($policy.ttl(TTL).build())
            .build();
        hitbox_tower::Cache::builder().backend(backend).config(config)
    }};
}

pub fn hitbox(workload: Workload) -> Contender {
    let layer = hitbox_builder!(workload, PolicyConfig::builder()).build();
    contender::<_, Empty<Bytes>, _>("hitbox (bincode)", workload, layer.layer(Origin(workload)))
}

/// hitbox with its request collapsing on.
pub fn hitbox_herd(workload: Workload) -> Contender {
    let policy = PolicyConfig::builder().concurrency(ConcurrencyLimit::new(1).unwrap());
    let layer = hitbox_builder!(workload, policy)
        .concurrency_manager(BroadcastConcurrencyManager::new())
        .build();
    let gate = crate::herd::Gate::new(workload);
    crate::herd::release("hitbox (bincode)", layer.layer(gate.clone()), gate)
}
