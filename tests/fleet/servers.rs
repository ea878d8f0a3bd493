//! Real servers on free loopback ports, ended when dropped.

use std::process::{Child, Command, Stdio};

use redis::FromRedisValue;
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use crate::rig::{ms, secs};

/// A process that this test started.
pub struct Process(pub Child);

impl Process {
    /// `STOP` freezes it, and `CONT` thaws it.
    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{name} {}", self.0.id())])
                .status()
                .unwrap()
                .success()
        );
    }

    pub fn kill(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Polls until `test` holds. Other processes do not run on paused time.
pub async fn eventually(what: &str, mut test: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !test().await {
        assert!(began.elapsed() < secs(40), "never: {what}");
        sleep(ms(10)).await;
    }
}

/// A port below those that the system hands to clients, so that it is still free at a restart.
pub fn free_port() -> u16 {
    let is_free = |port: &u16| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok();
    std::iter::repeat_with(|| rand::random_range(20_000..32_000)).find(is_free).unwrap()
}

pub struct Redis {
    pub process: Process,
    pub port: u16,
    pub directory: TempDir,
}

impl Redis {
    pub async fn start() -> Self {
        Self::with("").await
    }

    /// A configuration that starts with `sentinel` makes a sentinel.
    pub async fn with(configuration: &str) -> Self {
        let (port, directory) = (free_port(), TempDir::new().unwrap());
        let text = format!("port {port}\nbind 127.0.0.1\nsave \"\"\n{configuration}");
        std::fs::write(directory.path().join("redis.conf"), text).unwrap();
        let process = Self::spawn(&directory, port, configuration.starts_with("sentinel")).await;
        Self { process, port, directory }
    }

    /// Starts it again after a kill, from its snapshot if it has saved one.
    pub async fn restart(&mut self) {
        self.process = Self::spawn(&self.directory, self.port, false).await;
    }

    async fn spawn(directory: &TempDir, port: u16, is_sentinel: bool) -> Process {
        let program = std::env::var("REDIS_SERVER").unwrap_or("redis-server".into());
        let mut command = Command::new(&program);
        command
            .arg("redis.conf")
            .args(is_sentinel.then_some("--sentinel"))
            .current_dir(directory)
            .stdout(Stdio::null());
        let process = Process(command.spawn().unwrap_or_else(|error| {
            panic!("cannot start {program}: {error}; tests/run installs it")
        }));
        eventually("the server listens", async || {
            tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        })
        .await;
        process
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub async fn query<T: FromRedisValue>(&self, command: &redis::Cmd) -> T {
        let mut connection = redis::Client::open(self.url())
            .unwrap()
            .get_multiplexed_async_connection()
            .await
            .unwrap();
        command.query_async(&mut connection).await.unwrap()
    }

    /// Runs a command whose words are separated by spaces.
    pub async fn run<T: FromRedisValue>(&self, line: &str) -> T {
        self.query(redis::Cmd::new().arg(line.split(' ').collect::<Vec<_>>())).await
    }

    pub async fn order(&self, line: &str) {
        self.run::<redis::Value>(line).await;
    }

    pub async fn says(&self, line: &str, text: &str) -> bool {
        format!("{:?}", self.run::<redis::Value>(line).await).contains(text)
    }

    /// The names of the records.
    pub async fn records(&self) -> Vec<String> {
        self.run("KEYS stampede:*:????????????????????????????????????????????????????????????????")
            .await
    }

    pub async fn leases(&self) -> Vec<String> {
        self.run("KEYS *:lease").await
    }

    /// Waits until no call's result is still on its way here.
    pub async fn settled(&self) {
        eventually("all leases are released", async || self.leases().await.is_empty()).await;
    }
}

/// A primary, its replica and a sentinel.
pub async fn sentinel_group() -> [Redis; 3] {
    let primary = Redis::with("repl-diskless-sync-delay 0").await;
    let replica = Redis::with(&format!("replicaof 127.0.0.1 {}", primary.port)).await;
    eventually("the replica is in step", async || {
        replica.says("INFO replication", "master_link_status:up").await
    })
    .await;
    let watch = format!(
        "sentinel monitor shop 127.0.0.1 {} 1\nsentinel down-after-milliseconds shop 1000\nsentinel failover-timeout shop 3000",
        primary.port
    );
    let sentinel = Redis::with(&watch).await;
    eventually("the sentinel knows the replica", async || {
        sentinel.says("SENTINEL REPLICAS shop", "\"ok\"").await
    })
    .await;
    [primary, replica, sentinel]
}

/// Three primaries, of which the first has nearly every slot, and a replica of that one.
pub async fn cluster() -> Vec<Redis> {
    let (mut nodes, mut buses) = (Vec::new(), Vec::new());
    for epoch in 1..=4 {
        let bus = free_port();
        let node = Redis::with(&format!("cluster-enabled yes\ncluster-port {bus}\ncluster-node-timeout 1000\nrepl-diskless-sync-delay 0")).await;
        node.order(&format!("CLUSTER SET-CONFIG-EPOCH {epoch}")).await;
        nodes.push(node);
        buses.push(bus);
    }
    for (node, slots) in nodes.iter().zip(["2 16383", "0 0", "1 1"]) {
        node.order(&format!("CLUSTER ADDSLOTSRANGE {slots}")).await;
    }
    for node in &nodes[1..] {
        node.order(&format!("CLUSTER MEET 127.0.0.1 {} {}", nodes[0].port, buses[0])).await;
    }
    for node in &nodes {
        eventually("the cluster is up", async || {
            node.says("CLUSTER INFO", "cluster_state:ok").await
        })
        .await;
    }
    let primary: String = nodes[0].run("CLUSTER MYID").await;
    nodes[3].order(&format!("CLUSTER REPLICATE {primary}")).await;
    nodes[0].order("SET replicated yes").await;
    eventually("the replica is in step", async || {
        nodes[3].says("INFO replication", "master_link_status:up").await
    })
    .await;
    for node in &nodes {
        eventually("all know the replica", async || node.says("CLUSTER NODES", "slave").await)
            .await;
    }
    nodes
}

/// Three primaries with equal runs of slots, as `redis-cli --cluster create` gives them.
pub async fn even_cluster(configuration: impl Fn(u16) -> String) -> Vec<(Redis, u16)> {
    let mut servers: Vec<(Redis, u16)> = Vec::new();
    let (mut first_bus, usual) = (
        None,
        "cluster-enabled yes\ncluster-require-full-coverage no\ncluster-node-timeout 1000\nrepl-diskless-sync-delay 0",
    );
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

/// Adds a replica of `primary` to the cluster of `primaries`.
pub async fn replica_of(primary: &Redis, primaries: &[(Redis, u16)]) -> Redis {
    let bus = free_port();
    let usual = "cluster-enabled yes\ncluster-require-full-coverage no\ncluster-node-timeout 1000";
    let replica = Redis::with(&format!("{usual}\ncluster-port {bus}")).await;
    primary.order(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", replica.port)).await;
    let id: String = primary.run("CLUSTER MYID").await;
    eventually("the replica knows the cluster", async || {
        replica.says("CLUSTER INFO", "cluster_slots_ok:16384").await
    })
    .await;
    replica.order(&format!("CLUSTER REPLICATE {id}")).await;
    eventually("the replica is in step", async || {
        replica.says("INFO replication", "master_link_status:up").await
    })
    .await;
    for (server, _) in primaries {
        eventually("all know the replica", async || server.says("CLUSTER NODES", "slave").await)
            .await;
    }
    replica
}
