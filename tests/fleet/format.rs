//! What is kept in Redis.

use std::collections::BTreeMap;

use crate::rig::*;
use crate::servers::*;

crate::trials!(
    version_1_is_read,
    every_key_expires_and_none_shows_a_request,
    a_corrupt_foreign_or_newer_record_is_a_counted_miss
);

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fleet/version-1.json");

/// The `tags` and `data` of each record, by its name.
type Records = BTreeMap<String, [String; 2]>;

fn node(protocol: Protocol, redis: &Redis, origin: &Origin) -> (Rig, Svc) {
    protocol.set_up(
        Options { redis: Some(redis.url()), ttl: Some(secs(86_400)), ..Options::default() },
        origin,
    )
}

/// The fixture holds what version 1 wrote for key 1 under each protocol. It never changes.
async fn version_1_is_read() {
    let records: Records =
        serde_json::from_str(&std::fs::read_to_string(FIXTURE).unwrap()).unwrap();
    let bytes = |hex: &str| {
        (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
            .collect::<Vec<_>>()
    };
    for protocol in PROTOCOLS {
        let redis = Redis::start().await;
        redis.order("ZADD stampede:{test}:log -5 head -5 floor -5 born 0 prefixes").await;
        let (now, _): (u64, u64) = redis.run("TIME").await;
        for (name, [tags, data]) in &records {
            let mut write = redis::cmd("HSET");
            write.arg(name).arg(&[("version", 1), ("stamp", 5), ("time", now * 1_000_000)]);
            redis.query::<()>(write.arg(&[("tags", bytes(tags)), ("data", bytes(data))])).await;
        }
        let (rig, guard) = node(protocol, &redis, &Origin::versions(ms(0)));
        assert_eq!(get(&guard, 1).await.unwrap(), "from version 1", "{protocol:?}");
        rig.purge(Purge::Tag(1)).await;
        assert_eq!(get(&guard, 1).await.unwrap(), "v1", "{protocol:?}");
    }
}

async fn every_key_expires_and_none_shows_a_request() {
    use axum::body::Body;
    use tower::{Layer, ServiceExt};

    let redis = Redis::with("rdbcompression no").await;
    let guard = tower_stampede::StampedeGuardLayer::http()
        .ttl(std::time::Duration::MAX)
        .redis(redis.url(), "test")
        .build();
    let service = guard.layer(tower::service_fn(async |request: http::Request<Body>| {
        let response = http::Response::builder().status(if request.uri().query().is_some() {
            200
        } else {
            500
        });
        after(
            if request.method() == "HEAD" { secs(99) } else { ms(0) },
            response.body(Body::from("the page")),
        )
        .await
    }));
    let send = |method: &str, url: &str| {
        let request =
            http::Request::builder().method(method).uri(url).header("x-api-key", "secret");
        service.clone().oneshot(request.body(Body::empty()).unwrap())
    };
    for (method, url) in [
        ("POST", "http://secret/secret?secret"),
        ("GET", "http://secret/secret?secret"),
        ("GET", "/secret"),
    ] {
        send(method, url).await.unwrap();
    }
    guard.invalidate_tag("secret").await.unwrap();
    tokio::spawn(send("HEAD", "/secret/held"));
    eventually("there is a log, a record, news and a lease", async || {
        redis.run::<usize>("DBSIZE").await == 4
    })
    .await;
    for name in redis.run::<Vec<String>>("KEYS *").await {
        assert!(redis.run::<i64>(&format!("PTTL {name}")).await > 0, "{name}");
    }
    redis.order("SAVE").await;
    let dump =
        String::from_utf8_lossy(&std::fs::read(redis.directory.path().join("dump.rdb")).unwrap())
            .into_owned();
    assert!(dump.contains("the page") && !dump.contains("secret"));
}

async fn a_corrupt_foreign_or_newer_record_is_a_counted_miss() {
    let redis = Redis::start().await;
    let origin = Origin::versions(ms(0));
    let ask = async || {
        let (rig, guard) = node(Protocol::Http, &redis, &origin);
        let answer = get(&guard, 1).await.unwrap();
        redis.settled().await;
        (answer, rig.stats().unreadable_records)
    };
    ask().await;
    let name = redis.records().await.remove(0);
    let damages: [fn(&mut Vec<u8>); 4] = [
        |data| data[0] = 3,
        |data| *data.last_mut().unwrap() ^= 1,
        |data| data.truncate(20),
        Vec::clear,
    ];
    for damage in damages {
        let mut data = redis.run(&format!("HGET {name} data")).await;
        damage(&mut data);
        redis.query::<()>(redis::cmd("HSET").arg(&name).arg("data").arg(data)).await;
        let expected = format!("v{}", origin.calls() + 1);
        assert_eq!([ask().await, ask().await], [(expected.clone(), 1), (expected, 0)]);
    }
    for foreign in ["SET NAME text", "HSET NAME stamp soon", "HDEL NAME time"] {
        redis.order(&foreign.replace("NAME", &name)).await;
        redis.order(&format!("SET {name}:lease text")).await;
        let expected = format!("v{}", origin.calls() + 1);
        assert_eq!([ask().await, ask().await], [(expected.clone(), 1), (expected, 0)], "{foreign}");
    }
    redis.order("SET stampede:{test}:log text").await;
    let expected = format!("v{}", origin.calls() + 1);
    assert_eq!([ask().await.0, ask().await.0], [expected.clone(), expected]);
}
