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
    records_and_purges_go_on_while_their_slot_migrates,
    a_tls_cluster_works_by_name_with_a_private_ca_and_a_client_certificate,
    the_application_chooses_the_tls_provider,
    an_invalidation_can_be_awaited_on_every_node,
    a_node_that_does_not_confirm_is_an_error_at_the_deadline,
);

pub struct Node {
    pub guard: StampedeGuardLayer<Keyed<u32, u32, String>>,
    service: Svc,
}

pub async fn node(tier: RedisTier, origin: &Origin) -> Node {
    let builder = StampedeGuardLayer::keyed(|key: &u32| Some(*key)).ttl(secs(600));
    let guard = builder
        .tags(|key, _| [format!("tens:{}", key / 10), "all".into()])
        .shared_tier(tier)
        .build();
    eventually("the link is up", async || guard.stats().is_shared_tier_up == Some(true)).await;
    Node { service: Svc::new(guard.layer(origin.service.clone()).map_err(Into::into)), guard }
}

pub async fn read(node: &Node, keys: std::ops::Range<u32>) -> Vec<String> {
    let mut values = Vec::new();
    for batch in Vec::from_iter(keys).chunks(100) {
        let batch = join_all(batch.iter().map(|key| get(&node.service, *key))).await;
        values.extend(batch.into_iter().map(Result::unwrap));
    }
    values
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

async fn records_and_purges_go_on_while_their_slot_migrates() {
    let (servers, origin) = (even_cluster(|_| String::new()).await, Origin::versions(ms(0)));
    let slot: u16 = servers[0].0.run("CLUSTER KEYSLOT test").await;
    let (from, to) =
        (&servers[usize::from(slot / 5462)].0, &servers[usize::from(slot / 5462 + 1) % 3].0);
    let (from_id, to_id): (String, String) =
        (from.run("CLUSTER MYID").await, to.run("CLUSTER MYID").await);
    let new_node = async || node(RedisTier::new(from.url(), "test").unwrap(), &origin).await;
    let (first, second) = (new_node().await, new_node().await);
    let values = read(&first, 0..100).await;
    from.settled().await;
    read(&second, 0..100).await;

    let (finish, finished) = tokio::sync::oneshot::channel();
    let holder = new_node().await.guard;
    let (caller, _holder) = (holder.clone(), holder);
    tokio::spawn(async move { caller.get_with(&600, || finished).await });
    eventually("a call has its lease", async || from.leases().await.len() == 1).await;
    to.order(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}")).await;
    from.order(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}")).await;
    finish.send(String::new()).unwrap();
    tokio::time::timeout(secs(1), from.settled()).await.expect("a lease ends with its call");
    let records = from.records().await;
    let stages = [&records[..50], &["stampede:{test}:log".into()], &records[50..], &[]];
    for (stage, keys) in (1..).zip(stages) {
        if keys.is_empty() {
            for server in [to, from] {
                server.order(&format!("CLUSTER SETSLOT {slot} NODE {to_id}")).await;
            }
        } else {
            from.order(&format!("MIGRATE 127.0.0.1 {}  0 5000 KEYS {}", to.port, keys.join(" ")))
                .await;
        }
        for _ in 0..20 {
            read(&second, 500..501).await;
            first.guard.invalidate(&500).everywhere(secs(10)).await.unwrap();
            assert_eq!(second.guard.peek(&500), None);
        }
        first.guard.invalidate_tag(format!("tens:{}", stage - 1)).await.unwrap();
        eventually("the purge arrives", async || second.guard.stats().entries == 100 - 10 * stage)
            .await;
        let seen = read(&new_node().await, 0..100).await;
        assert!(
            (0..100).all(|key| (seen[key] == values[key]) == (key >= 10 * stage)),
            "at stage {stage}"
        );
        assert!(
            [&first, &second].iter().all(|it| it.guard.stats().is_shared_tier_up == Some(true))
        );
    }
    let filled = read(&first, 100..110).await;
    to.settled().await;
    assert_eq!(read(&second, 100..110).await, filled);
}

/// With a second provider, rustls would panic in an application that relies on its own.
async fn the_application_chooses_the_tls_provider() {
    let arguments = "tree --offline -p tower-stampede --all-features -e normal --prefix none";
    let tree = Command::new(env!("CARGO")).args(arguments.split(' ')).output().unwrap();
    let tree = String::from_utf8(tree.stdout).unwrap();
    let has = |name| tree.lines().any(|line| line.split(' ').next() == Some(name));
    assert!(has("rustls") && !has("ring") && !has("aws-lc-rs"), "{tree}");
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
