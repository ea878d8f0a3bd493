//! One call for a whole fleet of processes.

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::harness::*;
use crate::rig::{ms, secs};
use crate::servers::*;

crate::trials!(
    eight_nodes_and_8000_requests_make_one_call_cold_and_at_expiry,
    a_killed_lease_holder_is_replaced_by_one_node,
    a_fill_ten_times_as_long_as_the_lease_runs_once,
    a_node_that_overran_its_lease_neither_releases_nor_overwrites,
    unshareable_keys_do_not_make_nodes_take_turns,
    failing_keys_cost_the_fleet_two_calls,
    a_response_that_is_not_kept_still_serves_the_fleet,
    a_stream_does_not_hold_other_nodes,
    the_lease_is_released_when_its_write_fails,
    variants_collapse_across_the_fleet,
    lifetimes_hold_on_nodes_whose_clocks_are_off,
);

async fn eight_nodes_and_8000_requests_make_one_call_cold_and_at_expiry() {
    let (redis, origin) = (Redis::start().await, Origin::start().await);
    let nodes: [_; 8] = origin.nodes(&redis.url()).await;
    let answers = parked(&origin, &nodes, "/", 1000).await;
    origin.hold_through(0);
    assert_eq!((answers.await, origin.calls("/")), (vec!["v1".to_owned(); 8000], 1));
    let newcomer = origin.node(&redis.url(), Setting::default());
    assert_eq!((newcomer.get("/").await, origin.calls("/")), ("v1".into(), 1));

    assert_eq!(crowd(&nodes, "/brief", 1).await, ["v1"; 8]);
    sleep(secs(3)).await;
    origin.hold_through(2);
    assert_eq!(
        crowd(&nodes, "/brief", 1000).await,
        ["v1"; 8000],
        "stale, while one node refreshes"
    );
    assert_eq!(newcomer.get("/brief").await, "v1", "even on a node that has never seen it");
    assert_eq!(origin.calls("/brief"), 2);
    let began = Instant::now();
    origin.hold_through(0);
    for node in &nodes {
        node.comes_to_serve("/brief", "v2").await;
    }
    // The time that the call was held counts against the new lifetime, which may have run out.
    assert!(origin.calls("/brief") <= 3 + began.elapsed().as_secs() as usize);
}

async fn a_killed_lease_holder_is_replaced_by_one_node() {
    let (redis, origin) = (Redis::start().await, Origin::start().await);
    let [mut holder, others @ ..]: [_; 5] = origin.nodes(&redis.url()).await;
    let _doomed = parked(&origin, std::slice::from_ref(&holder), "/", 1).await;
    let answers = parked(&origin, &others, "/", 10).await;
    origin.hold_through(1);
    holder.process.kill();
    assert_eq!(timeout(secs(3), answers).await.unwrap(), ["v2"; 40]);
    assert_eq!(origin.calls("/"), 2);
}

async fn a_fill_ten_times_as_long_as_the_lease_runs_once() {
    let (redis, origin) = (Redis::start().await, Origin::start().await);
    let nodes =
        [(); 3].map(|()| origin.node(&redis.url(), Setting { lease: 600, ..Setting::default() }));
    let answers = parked(&origin, &nodes, "/", 10).await;
    sleep(ms(6000)).await;
    origin.hold_through(0);
    assert_eq!((answers.await, origin.calls("/")), (vec!["v1".to_owned(); 30], 1));
}

async fn a_node_that_overran_its_lease_neither_releases_nor_overwrites() {
    for successor_ends_first in [true, false] {
        let (redis, origin) = (Redis::start().await, Origin::start().await);
        let [late, successor, reader] = origin.nodes(&redis.url()).await;
        origin.hold_through(1);
        let first = late.start("/");
        origin.await_calls("/", 1).await;
        late.process.signal("STOP");
        if successor_ends_first {
            assert_eq!(successor.get("/").await, "v2");
            redis.settled().await;
        }
        origin.hold_through(0);
        if !successor_ends_first {
            // The first answer is in the frozen node's socket before the second call is held.
            sleep(ms(200)).await;
            origin.hold_through(2);
            successor.start("/");
            origin.await_calls("/", 2).await;
        }
        late.process.signal("CONT");
        assert_eq!(first.await.unwrap(), "v1");
        assert_eq!(late.purge("tag=unused").await, "ok");
        assert_eq!(redis.leases().await.len(), usize::from(!successor_ends_first));
        origin.hold_through(0);
        assert_eq!((reader.get("/").await, origin.calls("/")), ("v2".into(), 2));
    }
}

async fn unshareable_keys_do_not_make_nodes_take_turns() {
    let (redis, origin) = (Redis::start().await, Origin::start().await);
    let nodes: [_; 4] = origin.nodes(&redis.url()).await;
    let answers = parked(&origin, &nodes, "/private", 5).await;
    // Only the first call gets through, so all the others must be under way together.
    origin.hold_all_but(1);
    origin.await_calls("/private", 20).await;
    redis.settled().await;
    origin.hold_through(0);
    assert_eq!(answers.await.into_iter().collect::<std::collections::HashSet<_>>().len(), 20);
    assert!(redis.records().await.is_empty());
}

async fn failing_keys_cost_the_fleet_two_calls() {
    for each in [1, 10] {
        let (redis, origin) = (Redis::start().await, Origin::start().await);
        let nodes: [_; 5] = origin.nodes(&redis.url()).await;
        let answers = parked(&origin, &nodes, "/failing", each).await;
        origin.hold_through(0);
        assert_eq!(
            (answers.await, origin.calls("/failing")),
            (vec!["503".to_owned(); 5 * each], 2)
        );
        timeout(secs(1), redis.settled()).await.unwrap();
    }
}

async fn a_response_that_is_not_kept_still_serves_the_fleet() {
    let (redis, origin) = (Redis::start().await, Origin::start().await);
    let nodes: [_; 4] = origin.nodes(&redis.url()).await;
    let answers = parked(&origin, &nodes, "/momentary", 5).await;
    origin.hold_through(0);
    assert_eq!(answers.await, ["v1"; 20]);
    assert_eq!(nodes[0].get("/momentary").await, "v2");
}

async fn a_stream_does_not_hold_other_nodes() {
    let (redis, origin) = (Redis::start().await, Origin::start().await);
    let nodes: [_; 3] = origin.nodes(&redis.url()).await;
    let heads =
        timeout(secs(5), join_all(nodes.iter().map(|node| node.send("GET", "/stream", "a")))).await;
    assert_eq!(origin.calls("/stream"), 3);
    drop(heads.unwrap());
    redis.settled().await;
}

async fn the_lease_is_released_when_its_write_fails() {
    let (redis, origin) = (Redis::start().await, Origin::start().await);
    let nodes = [(); 2]
        .map(|()| origin.node(&redis.url(), Setting { lease: 60_000, ..Setting::default() }));
    let answers = parked(&origin, &nodes, "/", 1).await;
    redis.order("ACL SETUSER default -hset").await;
    origin.hold_through(0);
    let mut answers = timeout(secs(5), answers).await.unwrap();
    answers.sort();
    assert_eq!(answers, ["v1", "v2"]);
    assert!(redis.leases().await.is_empty() && redis.records().await.is_empty());
}

async fn variants_collapse_across_the_fleet() {
    let (redis, origin) = (Redis::start().await, Origin::start().await);
    let [newcomer, nodes @ ..]: [_; 5] = origin.nodes(&redis.url()).await;
    let ask = async |(node, agent): (&Node, &str)| {
        assert_eq!(read(node.send("GET", "/varied", agent).await.unwrap()).await, agent)
    };
    join_all(
        nodes
            .iter()
            .flat_map(|node| ["a", "b", "c"].repeat(5).into_iter().map(move |agent| (node, agent)))
            .map(ask),
    )
    .await;
    for agent in ["c", "a", "b"] {
        ask((&newcomer, agent)).await;
    }
    assert_eq!(origin.calls("/varied"), 3);
}

async fn lifetimes_hold_on_nodes_whose_clocks_are_off() {
    let preload = std::process::Command::new("faketime")
        .args(["-f", "+0", "printenv", "LD_PRELOAD"])
        .output();
    let preload =
        String::from_utf8(preload.expect("faketime is missing; tests/run installs it").stdout)
            .unwrap();
    let (redis, origin) = (Redis::start().await, Origin::start().await);
    let nodes = ["+15m", "-15m"].map(|offset| {
        let environment = vec![
            ("LD_PRELOAD", preload.trim().into()),
            ("FAKETIME", offset.into()),
            ("DONT_FAKE_MONOTONIC", "1".into()),
            ("FAKETIME_FORCE_MONOTONIC_FIX", "0".into()),
        ];
        origin.node(&redis.url(), Setting { environment, ..Setting::default() })
    });
    linked(&nodes, true).await;
    let head = async |node: &Node, path| {
        node.send("GET", path, "a").await.unwrap().unwrap().headers().clone()
    };
    let mut clocks = Vec::new();
    for node in &nodes {
        clocks.push(
            httpdate::parse_http_date(head(node, "/_linked").await["date"].to_str().unwrap())
                .unwrap(),
        );
    }
    assert!(clocks[0].duration_since(clocks[1]).unwrap() > secs(29 * 60));

    for (filler, reader, path) in
        [(&nodes[0], &nodes[1], "/brief/1"), (&nodes[1], &nodes[0], "/brief/2")]
    {
        filler.get(path).await;
        sleep(secs(1)).await;
        let shared = head(reader, path).await;
        assert!(
            matches!(shared["age"].to_str().unwrap(), "1" | "2") && origin.calls(path) == 1,
            "{shared:?}"
        );
        sleep(secs(2)).await;
        assert_eq!(head(reader, path).await["cache-status"], "stampede; hit; detail=stale");
    }
}
