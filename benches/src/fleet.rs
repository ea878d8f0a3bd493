//! The shared tier, on a `redis-server` that this starts.

use std::convert::Infallible;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::Empty;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncCommands, IntoConnectionInfo};
use tokio::runtime::Runtime;
use tokio::task::yield_now;
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{Builder, Http, StampedeGuardLayer};

use crate::harness::{Contender, Race};
use crate::herd::Gate;
use crate::peers::{TTL, contender, guard};
use crate::workload::{Keys, Origin, Workload};

const KEYS: u64 = 1000;

/// Connections outlive rounds, so all that is timed here runs on this one thread.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
});

pub fn races() -> Vec<Race> {
    let hits = |body, at_once| {
        move || {
            shared_hits(Workload { keys: Keys::Uniform(KEYS), body, ..Workload::USUAL }, at_once)
        }
    };
    vec![
        Race::new("Redis: shared-tier hit, 1 KiB", hits(1024, 1)).warmed_by(KEYS),
        Race::new("Redis: shared-tier hit, 100 KiB", hits(100 << 10, 1)).warmed_by(KEYS),
        Race::new("Redis: each of 64 shared-tier hits at once, 1 KiB", hits(1024, 64))
            .warmed_by(100),
        Race::new("Redis: news from another node", news).warmed_by(100),
        Race::new("Redis: local hit", local_hits),
    ]
}

struct Server(Child, String);

impl Server {
    fn start() -> Arc<Self> {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut command = Command::new("redis-server");
        command
            .args(["--port", &port.to_string(), "--bind", "127.0.0.1", "--save", ""])
            .stdout(Stdio::null());
        let child = command.spawn().expect("redis-server is missing; tests/run installs it");
        while std::net::TcpStream::connect(("127.0.0.1", port)).is_err() {
            std::thread::sleep(Duration::from_millis(10));
        }
        Arc::new(Self(child, format!("redis://127.0.0.1:{port}")))
    }

    fn node(&self, builder: Builder<Http>) -> StampedeGuardLayer {
        let _runtime = RUNTIME.enter();
        builder.ttl(TTL).redis(&self.1, "bench").build()
    }

    fn connection(&self) -> MultiplexedConnection {
        let info = self
            .1
            .as_str()
            .into_connection_info()
            .unwrap()
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        RUNTIME
            .block_on(redis::Client::open(info).unwrap().get_multiplexed_async_connection())
            .unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// `operation` returns the time that counts.
fn on_runtime<F>(
    name: &'static str,
    server: &Arc<Server>,
    operation: impl Fn(u64) -> F + Sync + 'static,
) -> Contender
where
    F: Future<Output = Duration> + Send + 'static,
{
    Contender::timing_itself(name, server.clone(), async move |_, number| {
        RUNTIME.spawn(operation(number)).await.unwrap()
    })
}

async fn timed(work: impl Future) -> Duration {
    let began = Instant::now();
    work.await;
    began.elapsed()
}

/// The time for each of `count` operations that run at once.
async fn each_of<F: Future>(count: u64, operation: impl Fn(u64) -> F) -> Duration {
    timed(join_all((0..count).map(operation))).await / count as u32
}

fn bare_get(server: &Arc<Server>, bytes: usize, at_once: u64) -> Contender {
    let mut connection = server.connection();
    RUNTIME.block_on(connection.set::<_, _, ()>("bare", vec![0u8; bytes])).unwrap();
    on_runtime("bare GET", server, move |_| {
        let connection = connection.clone();
        each_of(at_once, move |_| {
            let mut connection = connection.clone();
            async move { assert_eq!(connection.get::<_, Vec<u8>>("bare").await.unwrap().len(), bytes) }
        })
    })
}

fn shared_hits(workload: Workload, at_once: u64) -> Vec<Contender> {
    let server = Server::start();
    let mut filler = server.node(StampedeGuardLayer::http()).layer(Origin(workload));
    RUNTIME.block_on(async {
        for key in 0..KEYS {
            workload.send::<_, Empty<Bytes>, _>(&mut filler, key).await;
        }
    });
    // Too small for the keys, so that it finds nearly all of them only in Redis.
    let reader = server.node(StampedeGuardLayer::http().capacity(8 * (workload.body + 4096)));
    let unreachable = service_fn(async |_| -> Result<http::Response<Empty<Bytes>>, Infallible> {
        panic!("the tier missed")
    });
    let service = reader.layer(unreachable);
    let shared = on_runtime("tower-stampede", &server, move |number| {
        let service = service.clone();
        each_of(at_once, move |index| {
            let mut service = service.clone();
            async move {
                workload.send::<_, Empty<Bytes>, _>(&mut service, number * at_once + index).await
            }
        })
    });
    vec![bare_get(&server, workload.body + 200, at_once), shared]
}

fn news() -> Vec<Contender> {
    let (server, workload) =
        (Server::start(), Workload { keys: Keys::Distinct, ..Workload::USUAL });
    let [near, far] = [(); 2].map(|()| server.node(StampedeGuardLayer::http()));
    let gate = Gate::new(workload);
    let (holder, waiter, watched) =
        (near.layer(gate.clone()), far.layer(gate.clone()), near.clone());
    let wake = on_runtime("a waiter wakes", &server, move |number| {
        let (holder, waiter, gate, watched) =
            (holder.clone(), waiter.clone(), gate.clone(), watched.clone());
        async move {
            tokio::spawn(holder.oneshot(workload.request::<Empty<Bytes>>(number)));
            while watched.stats().fills_in_flight == 0 {
                yield_now().await;
            }
            let waiting = tokio::spawn(waiter.oneshot(workload.request::<Empty<Bytes>>(number)));
            tokio::time::sleep(Duration::from_millis(1)).await;
            gate.open();
            timed(async { waiting.await.unwrap().unwrap() }).await
        }
    });

    let reader = server.node(StampedeGuardLayer::http());
    let service = reader.layer(Origin(workload));
    let arrive = on_runtime("a purge arrives", &server, move |number| {
        let (near, reader, mut service) = (near.clone(), reader.clone(), service.clone());
        async move {
            workload.send::<_, Empty<Bytes>, _>(&mut service, u64::MAX - number).await;
            tokio::time::sleep(Duration::from_millis(1)).await;
            let uri = workload.request::<()>(u64::MAX - number).uri().clone();
            timed(async {
                near.invalidate_path(uri.path()).await.unwrap();
                while reader.stats().entries > 0 {
                    yield_now().await;
                }
            })
            .await
        }
    });
    vec![bare_get(&server, 1, 1), wake, arrive]
}

fn local_hits() -> Vec<Contender> {
    let (server, workload) = (Server::start(), Workload::USUAL);
    let service = server.node(StampedeGuardLayer::http()).layer(Origin(workload));
    vec![
        guard(workload),
        contender::<_, Empty<Bytes>, _>("the same with Redis", workload, service).keeping(server),
    ]
}
