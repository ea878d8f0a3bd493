//! Records of the shared tier with any content, under a right checksum.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::StampedeGuardLayer;
use tower_stampede::tier::{Answer, Purge, Query, Record, SharedTier, TierError};

/// Has one record, under every key.
struct Tier(Vec<u8>);

impl SharedTier for Tier {
    fn listen(&self, _: Box<dyn Fn(Purge) + Send + Sync>) {}

    fn acquire<'a>(&'a self, query: &'a Query) -> BoxFuture<'a, Result<Answer, TierError>> {
        let sum = crc32fast::hash(&[&query.key[..], &self.0].concat()).to_be_bytes();
        let data = [&[1], &sum[..], &self.0].concat();
        let record = Record { version: 1, age: Duration::from_secs(1), is_outdated: false, data };
        let is_new = query.newer_than == 0 && query.news_after.is_none();
        Box::pin(async move { Ok(if is_new { Answer::Record(record) } else { Answer::GoAlone }) })
    }

    fn purge(&self, _: Purge) -> BoxFuture<'_, Result<(), TierError>> {
        Box::pin(async { Ok(()) })
    }

    fn is_available(&self) -> bool {
        true
    }
}

pub async fn read(protocol: u8, content: &[u8]) {
    let tier = Tier(content.to_vec());
    if protocol == b'K' {
        let guard = StampedeGuardLayer::keyed(|key: &u32| Some(*key)).shared_tier(tier).build();
        let service = guard.layer(service_fn(async |_| Ok::<Vec<String>, Infallible>(Vec::new())));
        _ = service.oneshot(1).await;
        return;
    }
    let guard = StampedeGuardLayer::http().shared_tier(tier).build();
    let origin = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
    for (name, value) in [("accept", "*/*"), ("range", "bytes=1-2"), ("if-none-match", "\"1\"")] {
        let request = Request::get("/").header(name, value).body(String::new()).unwrap();
        _ = guard.layer(origin).oneshot(request).await.unwrap().into_body().collect().await;
        tokio::time::sleep(Duration::from_secs(100)).await;
    }
}
