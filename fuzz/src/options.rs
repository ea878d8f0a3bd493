//! The text that users give to options and invalidations.

use std::time::Duration;

use tower_stampede::{RedisTier, StampedeGuardLayer};

pub async fn parse(bytes: &[u8]) {
    _ = StampedeGuardLayer::grpc_from_descriptors(bytes).try_build();
    let Ok(text) = str::from_utf8(bytes) else { return };
    // Only a guard that is built with it would connect.
    _ = RedisTier::new(text, "shop");
    _ = StampedeGuardLayer::grpc([text]).try_build();

    let http = || StampedeGuardLayer::http().ttl(Duration::MAX);
    _ = http().only_paths([text]).try_build();
    _ = http().key_on_body().post_reads(text, |_| true).try_build();
    _ = http().ignore_cookie(text).try_build();
    _ = http().key_on_header(text).try_build();

    // A URL that can be stored can be invalidated.
    let guard = http().build();
    if let Ok(request) = http::Request::get(text).body(String::new()) {
        guard.insert(request, http::Response::new(String::new())).await;
    }
    if guard.invalidate_url(text).await.is_ok() {
        assert_eq!(guard.stats().entries, 0, "{text:?} is still stored");
    }
    _ = guard.invalidate_path(text).await;
    _ = guard.invalidate_prefix(text).await;
}
