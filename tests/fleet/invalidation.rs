//! Invalidation across processes.

use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::harness::*;
use crate::servers::*;

crate::trials!(
    each_form_reaches_redis_before_it_returns_and_then_every_node,
    a_write_through_one_node_invalidates_all,
    a_soft_purge_costs_the_fleet_one_refresh,
    a_purge_during_another_nodes_fill_keeps_its_value_out_of_both_tiers,
    a_purge_during_another_nodes_read_keeps_the_value_out_of_its_store,
    a_node_that_lost_its_subscription_catches_up_exactly,
    a_node_that_missed_more_than_the_log_holds_starts_over,
    a_purge_without_redis_is_local_reported_and_replayed,
);

const FORMS: [&str; 4] = ["path=/a/1", "prefix=/a/", "tag=tea", "all="];

async fn each_form_reaches_redis_before_it_returns_and_then_every_node() {
    for (form, unrelated) in FORMS.into_iter().zip(["v1", "v1", "v2", "v2"]) {
        let (redis, origin) = (Redis::start().await, Origin::start().await);
        let [purger, warm] = origin.nodes(&redis.url()).await;
        assert_eq!([warm.get("/a/1").await, warm.get("/b").await], ["v1"; 2]);
        redis.settled().await;
        assert_eq!(purger.purge(form).await, "ok");
        let newcomer = origin.node(&redis.url(), Setting::default());
        assert_eq!(
            [newcomer.get("/a/1").await, newcomer.get("/b").await],
            ["v2", unrelated],
            "{form}"
        );
        warm.comes_to_serve("/a/1", "v2").await;
        assert_eq!((purger.get("/a/1").await, origin.calls("/a/1")), ("v2".into(), 2), "{form}");
    }
}

async fn a_write_through_one_node_invalidates_all() {
    let (redis, origin) = (Redis::start().await, Origin::start().await);
    let [writer, warm, cold] = origin.nodes(&redis.url()).await;
    warm.get("/").await;
    redis.settled().await;
    assert_eq!(read(writer.send("PUT", "/", "a").await.unwrap()).await, "v2");
    assert_eq!([cold.get("/").await, writer.get("/").await], ["v3"; 2]);
    warm.comes_to_serve("/", "v3").await;
}

async fn a_soft_purge_costs_the_fleet_one_refresh() {
    let (redis, origin) = (Redis::start().await, Origin::start().await);
    let nodes: [_; 4] = origin.nodes(&redis.url()).await;
    crowd(&nodes[1..], "/", 1).await;
    origin.hold_through(2);
    assert_eq!(nodes[1].purge("soft=/").await, "ok");
    assert_eq!(crowd(&nodes, "/", 20).await, ["v1"; 80]);
    origin.hold_through(0);
    for node in &nodes {
        node.comes_to_serve("/", "v2").await;
    }
    assert_eq!(origin.calls("/"), 2);
}

async fn a_purge_during_another_nodes_fill_keeps_its_value_out_of_both_tiers() {
    for (form, asks_meanwhile) in FORMS.into_iter().flat_map(|form| [(form, false), (form, true)]) {
        let (redis, origin) = (Redis::start().await, Origin::start().await);
        let [filler, purger] = origin.nodes(&redis.url()).await;
        origin.hold_through(1);
        let old = filler.start("/a/1");
        origin.await_calls("/a/1", 1).await;
        assert_eq!(purger.purge(form).await, "ok");
        let meanwhile = asks_meanwhile.then(|| purger.start("/a/1"));
        if asks_meanwhile && form != "tag=tea" {
            // The lease is void, so this need not wait for it.
            origin.await_calls("/a/1", 2).await;
        }
        origin.hold_through(0);
        assert_eq!(old.await.unwrap(), "v1");
        if let Some(meanwhile) = meanwhile {
            assert_eq!(meanwhile.await.unwrap(), "v2", "{form}");
        }
        redis.settled().await;
        assert_eq!([purger.get("/a/1").await, filler.get("/a/1").await], ["v2"; 2], "{form}");
    }
}

/// A relay to Redis that can hold back replies, or cut and refuse connections.
struct Relay {
    url: String,
    mode: watch::Sender<Mode>,
    is_holding: Arc<tokio::sync::Notify>,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Open,
    HoldRecords,
    Cut,
}

impl Relay {
    async fn to(redis: &Redis) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let relay = Self { url, mode: watch::Sender::new(Mode::Open), is_holding: Arc::default() };
        let (port, mode, is_holding) =
            (redis.port, relay.mode.subscribe(), relay.is_holding.clone());
        tokio::spawn(async move {
            while let Ok((node, _)) = listener.accept().await {
                tokio::spawn(Self::pass(node, port, mode.clone(), is_holding.clone()));
            }
        });
        relay
    }

    async fn pass(
        mut node: TcpStream,
        port: u16,
        mut mode: watch::Receiver<Mode>,
        is_holding: Arc<tokio::sync::Notify>,
    ) {
        let mut redis = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        let ((mut from_node, mut to_node), (mut from_redis, mut to_redis)) =
            (node.split(), redis.split());
        let mut cut = mode.clone();
        let replies = async {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = from_redis.read(&mut buffer).await {
                if buffer[..length].windows(6).any(|word| word == b"record")
                    && *mode.borrow() == Mode::HoldRecords
                {
                    is_holding.notify_one();
                    drop(mode.wait_for(|mode| *mode != Mode::HoldRecords).await);
                }
                _ = to_node.write_all(&buffer[..length]).await;
            }
        };
        tokio::select! {
            biased;
            () = async { drop(cut.wait_for(|mode| *mode == Mode::Cut).await) } => {}
            _ = tokio::io::copy(&mut from_node, &mut to_redis) => {}
            () = replies => {}
        }
    }
}

/// Redis, its origin, a node that reaches it directly, and one that does through a relay.
async fn with_relay() -> (Redis, Origin, Node, Relay, [Node; 1]) {
    let (redis, origin) = (Redis::start().await, Origin::start().await);
    let relay = Relay::to(&redis).await;
    let ([direct], relayed) = (origin.nodes(&redis.url()).await, origin.nodes(&relay.url).await);
    (redis, origin, direct, relay, relayed)
}

async fn a_purge_during_another_nodes_read_keeps_the_value_out_of_its_store() {
    for form in FORMS {
        let (redis, _origin, purger, relay, [reader]) = with_relay().await;
        purger.get("/a/1").await;
        redis.settled().await;
        relay.mode.send_replace(Mode::HoldRecords);
        let reading = reader.start("/a/1");
        relay.is_holding.notified().await;
        assert_eq!(purger.purge(form).await, "ok");
        // Time for the notification to overtake the record. The other order must do as well.
        tokio::time::sleep(crate::rig::ms(100)).await;
        relay.mode.send_replace(Mode::Open);
        assert_eq!(reading.await.unwrap(), "v1");
        assert_eq!(reader.get("/a/1").await, "v2", "{form}");
    }
}

async fn a_node_that_lost_its_subscription_catches_up_exactly() {
    let (_redis, origin, purger, relay, cut_off) = with_relay().await;
    let all = async || {
        [cut_off[0].get("/a").await, cut_off[0].get("/b/1").await, cut_off[0].get("/c").await]
    };
    all().await;
    relay.mode.send_replace(Mode::Cut);
    linked(&cut_off, false).await;
    assert_eq!([purger.purge("path=/a").await, purger.purge("prefix=/b").await], ["ok"; 2]);
    // More than one page of the log.
    futures_util::future::join_all(
        (0..2500).map(async |number| purger.purge(&format!("tag={number}")).await),
    )
    .await;
    assert_eq!(all().await, ["v1"; 3]);
    relay.mode.send_replace(Mode::Open);
    linked(&cut_off, true).await;
    assert_eq!((all().await, origin.calls("/c")), (["v2", "v2", "v1"].map(String::from), 1));
}

async fn a_node_that_missed_more_than_the_log_holds_starts_over() {
    let (redis, _origin, purger, relay, cut_off) = with_relay().await;
    cut_off[0].get("/a").await;
    redis.settled().await;
    relay.mode.send_replace(Mode::Cut);
    purger.purge("prefix=/a").await;
    futures_util::future::join_all(
        (0..4200).map(async |number| purger.purge(&format!("prefix=/{number}")).await),
    )
    .await;
    assert_eq!(redis.run::<usize>("ZCARD stampede:{test}:log").await, 4096 + 4);
    relay.mode.send_replace(Mode::Open);
    linked(&cut_off, true).await;
    assert_eq!(cut_off[0].get("/a").await, "v2");
}

async fn a_purge_without_redis_is_local_reported_and_replayed() {
    let (_redis, _origin, other, relay, cut_off) = with_relay().await;
    assert_eq!([other.get("/").await, cut_off[0].get("/").await], ["v1"; 2]);
    relay.mode.send_replace(Mode::Cut);
    assert_eq!(cut_off[0].purge("path=/").await, "local only: true");
    assert_eq!([other.get("/").await, cut_off[0].get("/").await], ["v1", "v2"]);
    relay.mode.send_replace(Mode::Open);
    other.comes_to_serve("/", "v3").await;
}
