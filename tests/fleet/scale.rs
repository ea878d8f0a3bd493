//! How the load on Redis grows with the fleet, by Redis's own counts.
//!
//! `NODES=1000 tests/run --test fleet load_on_redis -- --nocapture` measures a larger one.

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_stampede::RedisTier;

use crate::clusters::{node, read};
use crate::rig::*;
use crate::servers::*;

crate::trials!(the_load_on_redis_grows_in_step_with_the_nodes);

/// The scripts that Redis has run, and the bytes that it has sent.
async fn load(redis: &Redis) -> [f64; 2] {
    let info: redis::InfoDict = redis.run("INFO everything").await;
    let scripts: String = info.get("cmdstat_evalsha").unwrap();
    let scripts = scripts.split(['=', ',']).nth(1).unwrap().parse().unwrap();
    [scripts, info.get("total_net_output_bytes").unwrap()]
}

async fn the_load_on_redis_grows_in_step_with_the_nodes() {
    let most = std::env::var("NODES").map_or(30, |it| it.parse().expect("a number in NODES"));
    for count in [3, most] {
        let (redis, origin) = (Redis::start().await, Origin::versions(ms(200)));
        let mut nodes = Vec::new();
        for _ in 0..count {
            nodes.push(node(RedisTier::new(redis.url(), "test").unwrap(), &origin).await);
        }
        // Each scene is given four seconds, so that the heartbeats in them are alike.
        let during = async |scene: futures_util::future::LocalBoxFuture<'_, ()>| {
            let before = load(&redis).await;
            tokio::join!(scene, sleep(secs(4)));
            let after = load(&redis).await;
            [0, 1].map(|at| after[at] - before[at])
        };
        let idle = during(Box::pin(async {})).await;
        let crowd = during(Box::pin(async {
            for key in 0..5 {
                join_all(nodes.iter().map(|node| read(node, key..key + 1))).await;
            }
        }))
        .await;
        let purges = during(Box::pin(async {
            for tag in 0..100 {
                nodes[0].guard.invalidate_tag(tag.to_string()).await.unwrap();
            }
        }))
        .await;
        let (idle_scripts, for_key) = (idle[0] / 4.0, (crowd[0] - idle[0]) / 5.0);
        let for_purge = (purges[1] - idle[1]) / 100.0;
        println!(
            "{count} nodes: {idle_scripts:.0} scripts a second when idle, {for_key:.0} for a cold key, \
             and {for_purge:.0} bytes sent for an invalidation"
        );
        let count = f64::from(count);
        assert_eq!(origin.calls(), 5);
        assert!(
            idle_scripts <= 1.5 * count && for_key <= 4.0 * count && for_purge <= 200.0 * count
        );
    }
}
