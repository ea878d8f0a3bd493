//! An origin in this process, and nodes in others.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::ops::RangeInclusive;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use futures_util::future::join_all;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::rig::ms;
use crate::servers::{Process, eventually};

/// Answers `v1`, `v2` and so on for each path, with the tag `tea`, good for ten minutes. A word in
/// the path changes that: `brief`, `private`, `failing`, `momentary`, `varied`, `stream`.
pub struct Origin {
    address: String,
    calls: Arc<Mutex<HashMap<String, usize>>>,
    /// Calls with these numbers are held back.
    held: watch::Sender<RangeInclusive<usize>>,
}

impl Origin {
    pub async fn start() -> Self {
        let (calls, held) = (Arc::<Mutex<HashMap<_, _>>>::default(), watch::Sender::new(0..=0));
        let (counter, mut gate) = (calls.clone(), held.subscribe());
        let answer = async move |request: Request| {
            let path = request.uri().path();
            let call = *counter
                .lock()
                .unwrap()
                .entry(path.to_owned())
                .and_modify(|calls| *calls += 1)
                .or_insert(1);
            gate.wait_for(|held| !held.contains(&call)).await.unwrap();
            tokio::time::sleep(ms(20)).await;
            let word =
                ["brief", "private", "momentary"].into_iter().position(|word| path.contains(word));
            let directives = word.map_or("max-age=600", |at| {
                ["max-age=3, stale-while-revalidate=600", "private", "public"][at]
            });
            let mut response = Response::builder()
                .header("cache-control", directives)
                .header("cache-groups", "tea");
            let mut body = Body::from(format!("v{call}"));
            if path.contains("varied") {
                response = response.header("vary", "user-agent");
                body = request.headers()["user-agent"].as_bytes().to_vec().into();
            } else if path.contains("stream") {
                body = Body::from_stream(futures_util::stream::pending::<Result<String, String>>());
            }
            response.status(if path.contains("failing") { 503 } else { 200 }).body(body).unwrap()
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
        Self { address, calls, held }
    }

    pub fn calls(&self, path: &str) -> usize {
        self.calls.lock().unwrap().get(path).copied().unwrap_or(0)
    }

    pub fn hold_through(&self, call: usize) {
        self.held.send_replace(0..=call);
    }

    pub fn hold_all_but(&self, first_calls: usize) {
        self.held.send_replace(first_calls + 1..=usize::MAX);
    }

    pub async fn await_calls(&self, path: &str, calls: usize) {
        eventually("the origin is called", async || self.calls(path) >= calls).await;
    }

    /// Nodes that are connected to `url`.
    pub async fn nodes<const N: usize>(&self, url: &str) -> [Node; N] {
        let nodes = [(); N].map(|()| self.node(url, Setting::default()));
        linked(&nodes, true).await;
        nodes
    }

    pub fn node(&self, url: &str, setting: Setting) -> Node {
        Node::spawn(url, &self.address, setting)
    }
}

pub struct Setting {
    pub lease: u64,
    pub timeout: u64,
    pub environment: Vec<(&'static str, String)>,
}

impl Default for Setting {
    /// The timeout is long, since these tests can starve a small machine.
    fn default() -> Self {
        Self { lease: 2000, timeout: 2000, environment: Vec::new() }
    }
}

pub struct Node {
    pub process: Process,
    address: String,
    client: Client<HttpConnector, Body>,
}

impl Node {
    pub fn spawn(url: &str, origin: &str, setting: Setting) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env(
            crate::node::SETTING,
            format!("{url} {origin} {} {}", setting.lease, setting.timeout),
        );
        let mut child = command
            .envs(setting.environment)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let address = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let client = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
        Self { process: Process(child), address, client }
    }

    pub fn send(
        &self,
        method: &str,
        path: &str,
        agent: &str,
    ) -> JoinHandle<Option<Response<hyper::body::Incoming>>> {
        self.send_with(method, path, ("user-agent", agent))
    }

    pub fn send_with(
        &self,
        method: &str,
        path: &str,
        (name, value): (&str, &str),
    ) -> JoinHandle<Option<Response<hyper::body::Incoming>>> {
        let request =
            Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request =
            request.header(name, value).header("host", "shop").body(Body::empty()).unwrap();
        let response = self.client.request(request);
        tokio::spawn(async { response.await.ok() })
    }

    /// The body, the status if that is not 200, or `dead`.
    pub fn start(&self, path: &str) -> JoinHandle<String> {
        let response = self.send("GET", path, "a");
        tokio::spawn(async { read(response.await.unwrap()).await })
    }

    pub async fn get(&self, path: &str) -> String {
        self.start(path).await.unwrap()
    }

    pub async fn purge(&self, what: &str) -> String {
        self.get(&format!("/_purge?{what}")).await
    }

    pub async fn comes_to_serve(&self, path: &str, text: &str) {
        eventually(&format!("{path} is {text}"), async || self.get(path).await == text).await;
    }
}

pub async fn read(response: Option<Response<hyper::body::Incoming>>) -> String {
    match response {
        Some(response) if response.status() == 200 => {
            String::from_utf8(response.into_body().collect().await.unwrap().to_bytes().into())
                .unwrap()
        }
        Some(response) => response.status().as_str().to_owned(),
        None => "dead".to_owned(),
    }
}

/// Waits until every node is using Redis, or is not.
pub async fn linked(nodes: &[Node], is_linked: bool) {
    for node in nodes {
        node.comes_to_serve("/_linked", &format!("Some({is_linked})")).await;
    }
}

/// Starts `each` requests on every node.
pub fn crowd(nodes: &[Node], path: &str, each: usize) -> impl Future<Output = Vec<String>> + use<> {
    let requests: Vec<_> =
        (0..each).flat_map(|_| nodes.iter().map(|node| node.start(path))).collect();
    async { join_all(requests).await.into_iter().map(Result::unwrap).collect() }
}

/// Starts a crowd while the origin is held, and returns once every node is waiting for one call.
pub async fn parked(
    origin: &Origin,
    nodes: &[Node],
    path: &str,
    each: usize,
) -> impl Future<Output = Vec<String>> + use<> {
    origin.hold_through(usize::MAX);
    let answers = crowd(nodes, path, each);
    origin.await_calls(path, 1).await;
    // A node's questions to Redis are answered in order, so once this one is, so are those before.
    for node in nodes {
        assert_eq!(node.purge("tag=unused").await, "ok");
    }
    answers
}
