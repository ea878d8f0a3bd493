//! Redis is never a reason to fail.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tokio::time::{Instant, sleep, timeout};

use crate::harness::*;
use crate::rig::{ms, secs};
use crate::servers::*;

crate::trials!(
    no_request_fails_while_redis_is_stopped_frozen_flushed_or_restarted,
    nodes_start_without_redis_and_find_it_later,
    waiters_go_on_when_redis_dies_under_them,
    an_old_snapshot_brings_no_purged_record_back,
    no_request_fails_in_a_sentinel_failover,
    no_request_fails_in_a_cluster_failover,
    tls_and_passwords_work,
);

fn new_path() -> String {
    static LAST: AtomicUsize = AtomicUsize::new(0);
    format!("/{}", LAST.fetch_add(1, SeqCst))
}

/// Nodes with the default deadline.
fn hasty<const N: usize>(origin: &Origin, url: &str) -> [Node; N] {
    [(); N].map(|()| origin.node(url, Setting { timeout: 500, ..Setting::default() }))
}

/// Sends crowds at new keys until the fleet shares a call again. Each is answered in bounded time,
/// and collapsed at least on its own node.
async fn ride_out(origin: &Origin, nodes: &[Node]) {
    eventually("the fleet shares calls again", async || {
        let path = new_path();
        let answers = timeout(secs(5), crowd(nodes, &path, 10)).await.unwrap();
        assert!(
            answers.iter().all(|answer| answer.starts_with('v'))
                && origin.calls(&path) <= nodes.len()
        );
        origin.calls(&path) == 1
    })
    .await;
}

async fn no_request_fails_while_redis_is_stopped_frozen_flushed_or_restarted() {
    let (mut redis, origin) = (Redis::start().await, Origin::start().await);
    let nodes: [_; 3] = hasty(&origin, &redis.url());
    for fault in ["stopped", "frozen", "flushed", "unscripted", "full"] {
        ride_out(&origin, &nodes).await;
        let hot = new_path();
        crowd(&nodes, &hot, 1).await;
        let calls = origin.calls(&hot);
        match fault {
            "stopped" => redis.process.kill(),
            "frozen" => redis.process.signal("STOP"),
            "flushed" => redis.order("FLUSHALL").await,
            "unscripted" => redis.order("SCRIPT FLUSH").await,
            _ => redis.order("CONFIG SET maxmemory 1").await,
        }
        let began = Instant::now();
        for _ in 0..10 {
            let path = new_path();
            assert!(
                crowd(&nodes, &path, 10).await.iter().all(|answer| answer.starts_with('v')),
                "{fault}"
            );
            assert!(origin.calls(&path) <= 3, "{fault}");
        }
        assert!(began.elapsed() < secs(4), "{fault}: not every request waits for the deadline");
        assert!(crowd(&nodes, &hot, 10).await.iter().all(|answer| answer.starts_with('v')));
        assert!(origin.calls(&hot) <= calls + usize::from(fault == "flushed"), "{fault}");
        match fault {
            "stopped" => redis.restart().await,
            "frozen" => redis.process.signal("CONT"),
            _ => redis.order("CONFIG SET maxmemory 0").await,
        }
    }
    ride_out(&origin, &nodes).await;
}

async fn nodes_start_without_redis_and_find_it_later() {
    let (mut redis, origin) = (Redis::start().await, Origin::start().await);
    redis.process.kill();
    let nodes: [_; 2] = hasty(&origin, &redis.url());
    assert_eq!((crowd(&nodes, "/", 10).await.len(), origin.calls("/")), (20, 2));
    redis.restart().await;
    ride_out(&origin, &nodes).await;
    // What they filled alone is checked again, once.
    for node in &nodes {
        node.comes_to_serve("/", "v3").await;
    }
}

async fn waiters_go_on_when_redis_dies_under_them() {
    let (mut redis, origin) = (Redis::start().await, Origin::start().await);
    let nodes: [_; 3] = origin.nodes(&redis.url()).await;
    let answers = parked(&origin, &nodes, "/", 10).await;
    redis.process.kill();
    origin.hold_through(0);
    assert!(timeout(secs(2), answers).await.unwrap().iter().all(|answer| answer.starts_with('v')));
    assert_eq!(origin.calls("/"), 3);
}

async fn an_old_snapshot_brings_no_purged_record_back() {
    let (mut redis, origin) = (Redis::start().await, Origin::start().await);
    let nodes: [_; 1] = origin.nodes(&redis.url()).await;
    nodes[0].get("/").await;
    redis.settled().await;
    redis.order("SAVE").await;
    nodes[0].purge("path=/").await;
    sleep(ms(100)).await;
    redis.process.kill();
    linked(&nodes, false).await;
    redis.restart().await;
    linked(&nodes, true).await;
    assert_eq!((redis.records().await.len(), nodes[0].get("/").await), (1, "v2".into()));
}

async fn no_request_fails_in_a_sentinel_failover() {
    let ([mut primary, replica, sentinel], origin) =
        (sentinel_group().await, Origin::start().await);
    let nodes: [_; 3] = hasty(
        &origin,
        &format!("redis+sentinel://127.0.0.1:{},127.0.0.1:{}/shop/1", free_port(), sentinel.port),
    );
    ride_out(&origin, &nodes).await;
    primary.process.kill();
    ride_out(&origin, &nodes).await;
    assert!(replica.says("ROLE", "master").await && replica.says("INFO keyspace", "db1").await);
    invalidation_works(&nodes).await;
}

async fn no_request_fails_in_a_cluster_failover() {
    let (cluster, origin) = (cluster().await, Origin::start().await);
    // One fleet knows only the primary that will fail, and the other only a node without the slot.
    let nodes: Vec<_> =
        cluster[..2].iter().flat_map(|seed| hasty::<2>(&origin, &seed.url())).collect();
    ride_out(&origin, &nodes).await;
    cluster[0].process.signal("STOP");
    ride_out(&origin, &nodes).await;
    assert!(cluster[3].says("ROLE", "master").await);
    invalidation_works(&nodes).await;
}

async fn invalidation_works(nodes: &[Node]) {
    linked(nodes, true).await;
    let old = nodes[1].get("/purged").await;
    assert_eq!(nodes[0].purge("path=/purged").await, "ok");
    eventually("the purge arrives", async || nodes[1].get("/purged").await != old).await;
}

async fn tls_and_passwords_work() {
    let (files, port) = (tempfile::tempdir().unwrap(), free_port());
    let [certificate, key] =
        ["certificate", "key"].map(|name| files.path().join(name).display().to_string());
    let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE";
    let made = std::process::Command::new("openssl")
        .args(request.split(' '))
        .args(["-out", &certificate, "-keyout", &key])
        .output();
    assert!(made.expect("openssl is missing; tests/run installs it").status.success());
    let users = "user default off\nuser shop on >p@ss/word ~stampede:* &stampede:* +@all";
    let _redis = Redis::with(&format!("tls-port {port}\ntls-cert-file {certificate}\ntls-key-file {key}\ntls-auth-clients no\n{users}")).await;
    let origin = Origin::start().await;
    let node = |password, trusts: bool| {
        let environment = Vec::from_iter(trusts.then(|| ("SSL_CERT_FILE", certificate.clone())));
        origin.node(
            &format!("rediss://shop:{password}@localhost:{port}"),
            Setting { environment, ..Setting::default() },
        )
    };
    let right = "p%40ss%2Fword";
    for (node, expected) in [
        (node(right, true), "v1"),
        (node(right, true), "v1"),
        (node("wrong", true), "v2"),
        (node(right, false), "v3"),
    ] {
        assert_eq!(node.get("/").await, expected);
        // Its write is on its way before this is.
        node.purge("tag=unused").await;
    }
}
