//! Bodies count against `capacity` until their last reader lets go, and cannot take the whole store.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use crate::feed::*;
use crate::site::*;
use crate::streams::download;

const CAPACITY: usize = 64 * MIB;

/// A site with a full store, where `/<size>/…` is a chunked body of that many KiB.
async fn full_site() -> (Site, Feeds) {
    let feeds = Feeds::default();
    let of_site = feeds.clone();
    let site = Site::new(readme().capacity(CAPACITY), move |_, request| {
        let size: usize = request.uri.path().split('/').nth(1).unwrap().parse().unwrap();
        response(200, &[], of_site.body(size * KIB, 64 * KIB, Duration::from_millis(1)))
    });
    for number in 0..70 {
        download(&site, &format!("/1024/old{number}"), None).await.unwrap();
    }
    assert!(bytes(&site) > CAPACITY * 3 / 4);
    (site, feeds)
}

fn bytes(site: &Site) -> usize {
    site.guard.stats().bytes.unwrap()
}

#[tokio::test(start_paused = true)]
async fn clients_that_stop_reading_leave_other_keys_cached() {
    let (site, _) = full_site().await;
    let mut stalled = Vec::new();
    for number in 0..20 {
        stalled.push(site.open(request(&format!("/100000/{number}"), &[])).await);
        sleep(secs(1)).await;
    }
    let calls = site.calls();
    for _ in 0..20 {
        assert_eq!(download(&site, "/2048/hot", None).await, Ok(2 * MIB));
    }
    assert_eq!(site.calls(), calls + 1);
    assert!(bytes(&site) <= CAPACITY, "{} bytes", bytes(&site));
}

#[tokio::test(start_paused = true)]
async fn images_collapse_on_a_full_store() {
    let (site, _) = full_site().await;
    let (calls, paths) = (site.calls(), Vec::from_iter((0..50).map(|it| format!("/2048/{it}"))));
    let got =
        join_all(paths.iter().cycle().take(500).map(|path| download(&site, path, None))).await;
    assert_eq!((got, site.calls() - calls), (vec![Ok(2 * MIB); 500], 50));
}

#[tokio::test(start_paused = true)]
async fn slow_readers_slow_only_their_own_origin() {
    let (site, _) = full_site().await;
    let paths = Vec::from_iter((0..300).map(|it| format!("/3072/{it}")));
    let readers = join_all(paths.iter().map(|path| download(&site, path, Some(100 * KIB))));
    let watcher = async {
        let mut most = 0;
        for _ in 0..30 {
            sleep(secs(1)).await;
            most = most.max(bytes(&site));
            assert_eq!(download(&site, "/40/hot", None).await, Ok(40 * KIB));
        }
        most
    };
    let (got, most) = tokio::join!(readers, watcher);
    assert!(got == vec![Ok(3 * MIB); 300]);
    // Which entries the buffers evict depends on the store's random hashes.
    assert!(site.calls() <= 70 + 300 + 5, "{} calls", site.calls());
    assert!(most <= CAPACITY + CAPACITY / 8, "{} MiB", most / MIB);
}

#[tokio::test(start_paused = true)]
async fn a_body_counts_until_its_last_reader_lets_go() {
    for is_hit in [false, true] {
        let site = Site::new(readme(), |_, _| response(200, &[], vec![0; MIB]));
        if is_hit {
            site.get().await;
        }
        let readers = join_all([0, 1].map(|_| site.open(request("/", &[])))).await;
        assert_eq!(bytes(&site) / MIB, 1);
        site.guard.clear().await.unwrap();
        assert_eq!(bytes(&site), MIB);
        drop(readers);
        assert_eq!(bytes(&site), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn an_expired_entry_stays_only_if_it_can_be_revalidated() {
    for (headers, entries) in [(&[][..], 0), (&[("etag", "\"1\"")], 1)] {
        let site = Site::versions(readme(), 200, headers);
        site.get().await;
        sleep(secs(3600)).await;
        assert_eq!(site.guard.stats().entries, entries);
    }
}

#[tokio::test(start_paused = true)]
async fn clients_that_pin_evicted_entries_leave_other_keys_cached() {
    let (site, _) = full_site().await;
    let mut stalled = Vec::new();
    for path in (0..40).map(|number| format!("/1536/{number}")) {
        download(&site, &path, None).await.unwrap();
        stalled.push(site.open(request(&path, &[])).await);
    }
    site.guard.clear().await.unwrap();
    assert!(bytes(&site) >= CAPACITY * 3 / 4);
    let calls = site.calls();
    for _ in 0..20 {
        assert_eq!(download(&site, "/400/hot", None).await, Ok(400 * KIB));
    }
    assert_eq!(site.calls(), calls + 1);
}
