//! The promises that only real threads can break.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tokio::task::yield_now;

use crate::rig::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn racing_crowds_make_one_call_a_key() {
    for protocol in PROTOCOLS {
        let origin = Origin::new(async |_, key| {
            for _ in 0..key % 4 {
                yield_now().await;
            }
            Ok(key.to_string())
        });
        let guard =
            protocol.guard(Options { ttl: Some(secs(3600)), ..Options::default() }, &origin);
        for key in 0..1000 {
            assert_eq!(outcomes(crowd(&guard, key, 10)).await, vec![key.to_string(); 10]);
        }
        assert_eq!(origin.calls(), 1000);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_read_is_older_than_the_last_purge() {
    for protocol in PROTOCOLS {
        let (written, purged) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
        let database = written.clone();
        let origin = Origin::new(move |call, _| {
            let version = database.load(SeqCst);
            async move {
                for _ in 0..call % 3 {
                    yield_now().await;
                }
                Ok(version.to_string())
            }
        });
        let rig = protocol.rig(Options::default());
        let guard = rig.wrap(origin.service.clone());
        let reader = |_| {
            let (guard, purged) = (guard.clone(), purged.clone());
            tokio::spawn(async move {
                for _ in 0..2000 {
                    let at_least = purged.load(SeqCst);
                    let version: usize = get(&guard, 1).await.unwrap().parse().unwrap();
                    assert!(version >= at_least, "{protocol:?} read {version} after {at_least}");
                    yield_now().await;
                }
            })
        };
        let readers: Vec<_> = (0..6).map(reader).collect();
        for purge in [Purge::Key(1), Purge::Tag(1), Purge::Tag(1), Purge::All].into_iter().cycle() {
            let version = written.fetch_add(1, SeqCst) + 1;
            rig.purge(purge).await;
            purged.store(version, SeqCst);
            if readers.iter().all(|reader| reader.is_finished()) {
                break;
            }
        }
        for reader in readers {
            reader.await.unwrap();
        }
    }
}
