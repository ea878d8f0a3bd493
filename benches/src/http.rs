//! The HTTP races.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body::Body;
use http_body_util::{Empty, Full};
use tower::{Layer, Service, ServiceExt};
use tower_stampede::StampedeGuardLayer;

use crate::harness::{Contender, Race};
use crate::workload::{Origin, Workload};

const TTL: Duration = Duration::from_secs(3600);
const KEYS: u64 = 100_000;
/// About as many as fit in the capacity that the guard is given.
const ENTRIES: usize = 110_000;

pub fn races() -> Vec<Race> {
    let against_all = |workload| {
        move || {
            vec![
                floor(workload),
                guard(workload),
                resilience(workload),
                axum_cache(workload),
                http_cache(workload),
                hitbox(workload),
            ]
        }
    };
    let against_floor = |workload| move || vec![floor(workload), guard(workload)];
    let misses = || {
        [floor, guard, http_cache, hitbox]
            .map(|make| make(Workload::Misses).calling_origin())
            .into()
    };
    vec![
        Race::new("HTTP hit", against_all(Workload::OneKey)),
        Race::new("HTTP hit", against_all(Workload::OneKey)).on_threads(2),
        Race::new("HTTP hit, 100,000 keys", against_all(Workload::Keys(KEYS))).over_keys(KEYS),
        Race::new("HTTP hit with Vary", against_floor(Workload::Vary)),
        Race::new("HTTP 304 from the store", against_floor(Workload::Conditional)),
        Race::new("HTTP bypass", || {
            vec![floor(Workload::Bypass), guard(Workload::Bypass).calling_origin()]
        }),
        Race::new("HTTP miss, store full", misses).over_keys(KEYS),
    ]
}

fn contender<S, In, Out>(name: &'static str, workload: Workload, service: S) -> Contender
where
    S: Service<Request<In>, Response = Response<Out>> + Clone + Sync + 'static,
    In: Default + 'static,
    Out: Body + 'static,
{
    Contender::new(name, service, async move |service: &mut S, number| {
        workload.send(service, number).await
    })
}

fn floor(workload: Workload) -> Contender {
    contender::<_, Empty<Bytes>, _>("floor", workload, Origin(workload)).calling_origin()
}

fn guard(workload: Workload) -> Contender {
    let layer = StampedeGuardLayer::http().ttl(TTL).capacity(320 << 20).build();
    contender::<_, Empty<Bytes>, _>("tower-stampede", workload, layer.layer(Origin(workload)))
}

fn resilience(workload: Workload) -> Contender {
    let layer = tower_resilience_cache::CacheLayer::<Request<Empty<Bytes>>, Uri>::builder()
        .max_size(ENTRIES)
        .ttl(TTL)
        .key_extractor(|request| request.uri().clone())
        .build()
        .unwrap();
    contender("tower-resilience", workload, layer.layer(Origin(workload)))
}

fn axum_cache(workload: Workload) -> Contender {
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

fn http_cache(workload: Workload) -> Contender {
    use tower_http_cache::prelude::{CacheLayer, InMemoryBackend};
    let layer = CacheLayer::builder(InMemoryBackend::new(ENTRIES as u64)).ttl(TTL).build();
    contender::<_, Empty<Bytes>, _>("tower-http-cache", workload, layer.layer(Origin(workload)))
}

fn hitbox(workload: Workload) -> Contender {
    use hitbox_http::extractors::{Method, path::PathExtractor};
    use hitbox_http::predicates::{NeutralRequestPredicate, NeutralResponsePredicate};
    let backend = hitbox_moka::MokaBackend::builder()
        .max_entries(ENTRIES as u64)
        .value_format(hitbox_backend::format::BincodeFormat)
        .build();
    let config = hitbox::Config::builder()
        .request_predicate(NeutralRequestPredicate::<Empty<Bytes>>::new())
        .response_predicate(NeutralResponsePredicate::<Full<Bytes>>::new())
        .extractor(Method::new().path("/products/{id}"))
        .policy(hitbox::policy::PolicyConfig::builder().ttl(TTL).build())
        .build();
    let layer = hitbox_tower::Cache::builder().backend(backend).config(config).build();
    contender::<_, Empty<Bytes>, _>("hitbox (bincode)", workload, layer.layer(Origin(workload)))
}
