//! One namespace over a whole cluster, the user's own connection settings, and reading one's writes.

use std::process::Command;

use futures_util::future::join_all;
use tower::{Layer, ServiceExt};
use tower_stampede::{Keyed, RedisTier, StampedeGuardLayer};

use crate::relay::Relay;
use crate::rig::*;
use crate::servers::*;

crate::trials!(
    a_namespace_spreads_evenly_and_purges_stay_exact,
    the_loss_of_a_shard_affects_only_its_keys,
    a_tls_cluster_works_by_name_with_a_private_ca_and_a_client_certificate,
    an_invalidation_can_be_awaited_on_every_node,
    a_node_that_does_not_confirm_is_an_error_at_the_deadline,
);

struct Node {
    guard: StampedeGuardLayer<Keyed<u32, u32, String>>,
    service: Svc,
}

async fn node(tier: RedisTier, origin: &Origin) -> Node {
    let builder = StampedeGuardLayer::keyed(|key: &u32| Some(*key)).ttl(secs(600));
    let guard = builder
        .tags(|key, _| [format!("tens:{}", key / 10), "all".into()])
        .shared_tier(tier)
        .build();
    eventually("the link is up", async || guard.stats().is_shared_tier_up == Some(true)).await;
    Node { service: Svc::new(guard.layer(origin.service.clone()).map_err(Into::into)), guard }
}

async fn read(node: &Node, keys: std::ops::Range<u32>) -> Vec<String> {
    let mut values = Vec::new();
    for batch in Vec::from_iter(keys).chunks(100) {
        let batch = join_all(batch.iter().map(|key| get(&node.service, *key))).await;
        values.extend(batch.into_iter().map(Result::unwrap));
    }
    values
}

/// Three primaries with equal runs of slots, as `redis-cli --cluster create` gives them.
async fn even_cluster(configuration: impl Fn(u16) -> String) -> Vec<(Redis, u16)> {
    let mut servers: Vec<(Redis, u16)> = Vec::new();
    let (mut first_bus, usual) =
        (None, "cluster-enabled yes\ncluster-require-full-coverage no\ncluster-node-timeout 1000");
    for (epoch, slots) in ["0 5460", "5461 10922", "10923 16383"].into_iter().enumerate() {
        let (bus, other_port) = (free_port(), free_port());
        let server =
            Redis::with(&format!("{usual}\ncluster-port {bus}\n{}", configuration(other_port)))
                .await;
        server.order(&format!("CLUSTER SET-CONFIG-EPOCH {}", epoch + 1)).await;
        server.order(&format!("CLUSTER ADDSLOTSRANGE {slots}")).await;
        let (port, bus) = *first_bus.get_or_insert((server.port, bus));
        server.order(&format!("CLUSTER MEET 127.0.0.1 {port} {bus}")).await;
        servers.push((server, other_port));
    }
    for (server, _) in &servers {
        eventually("the cluster is whole", async || {
            server.says("CLUSTER INFO", "cluster_slots_ok:16384").await
                && server.says("CLUSTER INFO", "cluster_state:ok").await
        })
        .await;
    }
    servers
}

async fn sharded(servers: &[(Redis, u16)], origin: &Origin) -> Node {
    node(RedisTier::new(servers[0].0.url(), "test").unwrap().shards(3), origin).await
}

async fn records(servers: &[(Redis, u16)]) -> Vec<usize> {
    let count = async |(server, _): &(Redis, u16)| {
        server.settled().await;
        server.records().await.len()
    };
    join_all(servers.iter().map(count)).await
}

async fn a_namespace_spreads_evenly_and_purges_stay_exact() {
    let (servers, origin) = (even_cluster(|_| String::new()).await, Origin::versions(ms(0)));
    let (first, second) = (sharded(&servers, &origin).await, sharded(&servers, &origin).await);
    let values = read(&first, 0..10_000).await;
    let records = records(&servers).await;
    println!("three shards hold {records:?} records");
    assert!(records.iter().sum::<usize>() == 10_000 && records.iter().all(|it| *it <= 4000));
    assert!(read(&second, 0..100).await == values[..100]);

    first.guard.invalidate_tag("tens:3").everywhere(secs(5)).await.unwrap();
    let later = read(&second, 0..200).await;
    assert!((0..200).all(|key| (later[key] != values[key]) == (key / 10 == 3)));
}

async fn the_loss_of_a_shard_affects_only_its_keys() {
    let (mut servers, origin) = (even_cluster(|_| String::new()).await, Origin::versions(ms(0)));
    let (first, second) = (sharded(&servers, &origin).await, sharded(&servers, &origin).await);
    read(&first, 0..300).await;
    let lost = records(&servers).await[2];
    servers[2].0.process.kill();
    read(&second, 0..300).await;
    assert_eq!(origin.calls(), 300 + lost);

    assert!(first.guard.invalidate_tag("tens:0").await.unwrap_err().is_local_only());
    eventually("the other shards carry the purge", async || second.guard.stats().entries == 290)
        .await;
}

async fn a_tls_cluster_works_by_name_with_a_private_ca_and_a_client_certificate() {
    let files = tempfile::tempdir().unwrap();
    let [certificate, key] =
        ["certificate", "key"].map(|name| files.path().join(name).display().to_string());
    let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE";
    let made = Command::new("openssl")
        .args(request.split(' '))
        .args(["-out", &certificate, "-keyout", &key])
        .output();
    assert!(made.unwrap().status.success());
    let tls = format!(
        "tls-cluster yes\ntls-cert-file {certificate}\ntls-key-file {key}\ntls-ca-cert-file {certificate}"
    );
    let servers = even_cluster(|port| format!("tls-port {port}\n{tls}")).await;

    let [client_cert, client_key] = [&certificate, &key].map(|file| std::fs::read(file).unwrap());
    let certificates = redis::TlsCertificates {
        root_cert: Some(client_cert.clone()),
        client_tls: Some(redis::ClientTlsConfig { client_cert, client_key }),
    };
    let client =
        redis::Client::build_with_tls(format!("rediss://localhost:{}", servers[0].1), certificates)
            .unwrap();
    // Two of the three shards are reached by a redirect, to an address that the certificate lacks.
    let node =
        node(RedisTier::from_client(&client, "test").unwrap().shards(3), &Origin::versions(ms(0)))
            .await;
    read(&node, 0..100).await;
    assert_eq!(records(&servers).await.iter().sum::<usize>(), 100);
}

async fn an_invalidation_can_be_awaited_on_every_node() {
    let (redis, origin) = (Redis::start().await, Origin::versions(ms(0)));
    let relay = Relay::to(&redis, ms(20)).await;
    let (near, far) = (
        node(RedisTier::new(redis.url(), "test").unwrap(), &origin).await,
        node(RedisTier::new(&relay.url, "test").unwrap(), &origin).await,
    );
    for _ in 0..10 {
        let old = read(&far, 0..1).await;
        near.guard.invalidate(&0).everywhere(secs(5)).await.unwrap();
        assert_ne!(read(&far, 0..1).await, old);
    }
    read(&far, 0..5000).await;
    near.guard.invalidate_tag("all").everywhere(secs(5)).await.unwrap();
    assert_eq!(far.guard.stats().entries, 0, "a large purge is through too");

    let alone = StampedeGuardLayer::http().build();
    alone.clear().everywhere(ms(0)).await.unwrap();
}

async fn a_node_that_does_not_confirm_is_an_error_at_the_deadline() {
    let redis = Redis::start().await;
    let near = node(RedisTier::new(redis.url(), "test").unwrap(), &Origin::versions(ms(0))).await;
    let mut deaf = redis::Client::open(redis.url()).unwrap().get_async_pubsub().await.unwrap();
    deaf.subscribe("stampede:{test}:events:0").await.unwrap();
    let error = near.guard.clear().everywhere(ms(200)).await.unwrap_err();
    assert!(error.is_unconfirmed() && !error.is_local_only(), "{error}");
    drop(deaf);
    eventually("a node that has gone is not waited for", async || {
        near.guard.clear().everywhere(ms(200)).await.is_ok()
    })
    .await;
}
