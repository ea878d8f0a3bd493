//! Steady traffic from many users through three nodes, while Redis and the origin misbehave.
//!
//! `SOAK_SECONDS=600 tests/run --test fleet soak` runs it at length.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::Response;
use futures_util::future::join_all;
use http_body_util::BodyExt;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, interval, sleep, timeout};

use crate::harness::{Node, Setting, linked};
use crate::node::{SHARDS, VERSION};
use crate::relay::Relay;
use crate::rig::{ms, secs};
use crate::servers::{Redis, even_cluster, eventually, replica_of};

crate::trials!(
    a_soak_gives_no_wrong_or_old_answer_and_leaks_nothing,
    a_soak_on_a_distant_cluster_bears_writes_a_deploy_and_a_failover
);

const PAGES: usize = 8;
const CLIENTS: u64 = 24;
const DIRECTIVES: &str = "max-age=1, stale-while-revalidate=1, stale-if-error=2";
const OLDEST: Duration = secs(3);

pub fn length() -> Duration {
    secs(
        std::env::var("SOAK_SECONDS")
            .map_or(15, |it| it.parse().expect("a number in SOAK_SECONDS")),
    )
}

struct Site {
    began: Instant,
    versions: [AtomicU64; PAGES],
    calls: AtomicU64,
}

/// Answers with the user, the page, its version and the time. It is down for one second in seven,
/// and now and then a call fails, breaks off, is slow or is private.
async fn origin(State(site): State<Arc<Site>>, request: Request) -> Response {
    let page: usize = request.uri().path()[1..].parse().unwrap();
    let user = ["x-api-key", "cookie"].iter().find_map(|name| request.headers().get(*name));
    let (version, made) = (site.versions[page].load(SeqCst), site.began.elapsed());
    let stamp =
        format!("{} {page} {version} {}", user.unwrap().to_str().unwrap(), made.as_micros());
    let fault = StdRng::seed_from_u64(site.calls.fetch_add(1, SeqCst)).random_range(0..500);
    sleep(if fault == 0 { secs(2) } else { ms(2) }).await;
    let response = Response::builder().header("cache-groups", format!("page{page}"));
    let (status, directives, body) = match fault {
        _ if made.as_secs() % 7 == 6 => (503, "no-store", Body::empty()),
        1..10 => (500, "no-store", Body::empty()),
        10..20 => {
            let chunks = futures_util::stream::iter([Ok("cut"), Err("broken")]);
            (200, DIRECTIVES, Body::from_stream(chunks))
        }
        20..30 => (200, "private", stamp.into()),
        _ => (200, DIRECTIVES, stamp.into()),
    };
    response.status(status).header("cache-control", directives).body(body).unwrap()
}

struct Soak {
    site: Arc<Site>,
    origin: String,
    nodes: RefCell<Vec<Rc<Member>>>,
    answered: Cell<u64>,
    failed: Cell<u64>,
    oldest: Cell<Duration>,
}

struct Member {
    node: Node,
    /// For each page, the latest version after which this node has purged it.
    purged: [Cell<u64>; PAGES],
}

impl Soak {
    async fn start() -> Self {
        let (versions, calls, nodes, answered, failed, oldest) = Default::default();
        let site = Arc::new(Site { began: Instant::now(), versions, calls });
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let app = Router::new().fallback(origin).with_state(site.clone());
        tokio::spawn(axum::serve(listener, app).into_future());
        Self { site, origin: address, nodes, answered, failed, oldest }
    }

    /// Starts a node. Once there are three, it replaces the oldest, which ends with its last request.
    async fn deploy(&self, url: &str, environment: Vec<(&'static str, String)>) {
        let node = Node::spawn(
            url,
            &self.origin,
            Setting { timeout: 500, environment, ..Setting::default() },
        );
        linked(std::slice::from_ref(&node), true).await;
        let mut nodes = self.nodes.borrow_mut();
        nodes.insert(0, Rc::new(Member { node, purged: Default::default() }));
        nodes.truncate(3);
    }

    fn member(&self, number: usize) -> Rc<Member> {
        self.nodes.borrow()[number].clone()
    }

    async fn all_linked(&self) {
        for number in 0..3 {
            linked(std::slice::from_ref(&self.member(number).node), true).await;
        }
    }

    fn report(&self) {
        let (answered, failed, calls) =
            (self.answered.get(), self.failed.get(), self.site.calls.load(SeqCst));
        println!(
            "{answered} answered, the oldest at {:?}; {failed} failed; {calls} calls",
            self.oldest.get()
        );
        assert!(answered > 2 * failed, "too little got through to show anything");
    }

    async fn read(&self, random: &mut StdRng) {
        let (member, page) =
            (self.member(random.random_range(0..3)), random.random_range(0..PAGES));
        let user = format!("user={}", random.random_range(0..4));
        let header = if random.random_bool(0.05) { "cookie" } else { "x-api-key" };
        // A crawler's keys never repeat, and in time fill the store.
        let query = if random.random_bool(0.1) { random.random::<u64>() } else { 0 };
        let (asked, least) = (self.site.began.elapsed(), member.purged[page].get());
        let answer = async {
            let sent = member.node.send_with("GET", &format!("/{page}?{query}"), (header, &user));
            let response = sent.await.unwrap().filter(|response| response.status() == 200)?;
            Some(response.into_body().collect().await.ok()?.to_bytes())
        };
        let Some(body) = timeout(secs(15), answer).await.expect("a request hung") else {
            return self.failed.update(|count| count + 1);
        };
        let text = str::from_utf8(&body).unwrap();
        let [owner, number, version, made] = text.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{text:?} is a part of an answer")
        };
        assert_eq!((owner, number), (&*user, &*page.to_string()), "another's answer");
        assert!(version.parse::<u64>().unwrap() >= least, "{text:?} outlived the purge of {least}");
        let age = asked.saturating_sub(Duration::from_micros(made.parse().unwrap()));
        // A node may lose its core between two readings of its clock.
        assert!(age <= OLDEST + ms(100), "{text:?} was served at {age:?}");
        self.oldest.update(|oldest| oldest.max(age));
        self.answered.update(|count| count + 1);
    }

    async fn write(&self, random: &mut StdRng) {
        // The last page is left to grow old.
        let (member, page) =
            (self.member(random.random_range(0..3)), random.random_range(0..PAGES - 1));
        let version = self.site.versions[page].fetch_add(1, SeqCst) + 1;
        let purges =
            [format!("path=/{page}"), format!("tag=page{page}"), format!("prefix=/{page}")];
        member.node.purge(&purges[random.random_range(0..3)]).await;
        member.purged[page].set(version);
    }

    async fn traffic(&self, round: u64, until: Instant) {
        let client = async |number| {
            let mut random = StdRng::seed_from_u64(round * CLIENTS + number);
            while Instant::now() < until {
                if number == 0 {
                    self.write(&mut random).await
                } else {
                    self.read(&mut random).await
                }
                sleep(ms(if number == 0 { 200 } else { 5 })).await;
            }
        };
        join_all((0..CLIENTS).map(client)).await;
    }

    /// The most tasks, open files and resident KiB of any node, once it has gone quiet.
    async fn load(&self) -> [u64; 3] {
        let mut most = [0; 3];
        eventually("the nodes' tasks and connections end", async || {
            most = [0; 3];
            for number in 0..3 {
                let node = &self.member(number).node;
                for (most, figure) in most.iter_mut().zip(node.get("/_load").await.split(' ')) {
                    *most = figure.parse::<u64>().unwrap().max(*most);
                }
            }
            // Those of an idle node, and its pool of eight connections to the origin.
            most[0] <= 20 && most[1] <= 30
        })
        .await;
        most
    }
}

async fn plague(redis: &mut Redis, mut fault: u64, until: Instant) {
    while Instant::now() < until {
        sleep(secs(2)).await;
        fault += 1;
        match fault % 5 {
            0 => redis.order("FLUSHALL").await,
            1 => {
                redis.process.kill();
                sleep(secs(1)).await;
                redis.restart().await;
            }
            2 => redis.order("CLIENT KILL TYPE pubsub").await,
            // Within the nodes' deadline, and past it.
            _ => {
                redis.process.signal("STOP");
                sleep(ms(if fault % 5 == 3 { 400 } else { 1500 })).await;
                redis.process.signal("CONT");
            }
        }
    }
}

async fn a_soak_gives_no_wrong_or_old_answer_and_leaks_nothing() {
    let (soak, mut redis, mut loads) = (Soak::start().await, Redis::start().await, Vec::new());
    for _ in 0..3 {
        soak.deploy(&redis.url(), Vec::new()).await;
    }
    for round in 0..3 {
        let until = Instant::now() + length() / 3;
        tokio::join!(soak.traffic(round, until), plague(&mut redis, round, until));
        soak.all_linked().await;
        loads.push(soak.load().await);
    }
    soak.report();
    println!("tasks, files and KiB after each third: {loads:?}");
    // By no more than the store, which may still have been filling.
    assert!(loads[2][2] < loads[0][2] + (8 << 10), "memory grew");
}

async fn a_soak_on_a_distant_cluster_bears_writes_a_deploy_and_a_failover() {
    let (soak, mut servers) = (Soak::start().await, even_cluster(|_| String::new()).await);
    let (replica, mut relays) = (replica_of(&servers[2].0, &servers).await, Vec::new());
    for server in servers.iter().map(|(server, _)| server).chain([&replica]) {
        let relay = Relay::to(server, ms(4)).await;
        server.order(&format!("CONFIG SET cluster-announce-port {}", relay.port)).await;
        relays.push(relay);
    }
    for ((server, _), relay) in
        servers.iter().flat_map(|it| relays.iter().map(move |relay| (it, relay)))
    {
        let address = format!(":{}@", relay.port);
        eventually("redirects lead to the relays", async || {
            server.says("CLUSTER NODES", &address).await
        })
        .await;
    }
    let deploy = async |version: &str| {
        for _ in 0..3 {
            soak.deploy(&relays[0].url, vec![(SHARDS, "3".into()), (VERSION, version.into())])
                .await;
            sleep(ms(500)).await;
        }
    };
    deploy("1").await;

    let (until, mut sent) = (Instant::now() + length(), 0);
    let writes = async {
        let mut ticks = interval(ms(1));
        while ticks.tick().await < until {
            sent += 1;
            soak.member(sent % 3).node.start(&format!("/_purge?path=/other/{sent}"));
        }
    };
    let events = async {
        sleep(length() / 4).await;
        servers[2].0.process.kill();
        sleep(length() / 8).await;
        deploy("2").await;
    };
    tokio::join!(soak.traffic(0, until), writes, events);
    soak.all_linked().await;
    soak.report();
    println!("{sent} writes");
    assert!(replica.says("ROLE", "master").await && !replica.records().await.is_empty());
    assert_eq!(soak.member(0).node.purge("all=").await, "ok");
}
