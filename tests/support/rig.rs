//! One scripted origin behind any protocol, so that each promise is tested once for all of them.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
#[cfg(feature = "grpc")]
use catalog::{
    Product, ProductId,
    catalog_server::{Catalog, CatalogServer},
};
use futures_util::FutureExt;
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
#[cfg(feature = "grpc")]
use prost::Message;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
#[cfg(feature = "grpc")]
use tonic::Status;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_stampede::{
    Cache, CircuitBreaker, GuardBody, KeepWarm, Keyed, OriginBudget, StampedeGuardLayer, Stats,
    Tags, WarmOutcome, Warming,
};
#[cfg(feature = "grpc")]
use tower_stampede::{Grpc, Share};

/// Answers that start with this are not for sharing.
pub const PRIVATE: &str = "private";

/// Maps a key to a text. Every text has the tags `all` and `key:N`.
pub type Svc = BoxCloneSyncService<u32, String, BoxError>;
pub type Answer = Result<String, BoxError>;

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub struct Origin {
    pub service: Svc,
    calls: Arc<AtomicUsize>,
    running: Arc<()>,
}

impl Origin {
    /// `script` gets the number of the call, from 1, and the key.
    pub fn new<F>(script: impl Fn(usize, u32) -> F + Clone + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Answer> + Send + 'static,
    {
        let calls = Arc::new(AtomicUsize::new(0));
        let counter = calls.clone();
        let running = Arc::new(());
        let weak = Arc::downgrade(&running);
        let service = Svc::new(service_fn(move |key| {
            let token = weak.upgrade();
            script(counter.fetch_add(1, SeqCst) + 1, key).inspect(|_| drop(token))
        }));
        Self { service, calls, running }
    }

    /// Answers `v1`, `v2` and so on, each after `delay`.
    pub fn versions(delay: Duration) -> Self {
        Self::new(move |call, _| after(delay, Ok(format!("v{call}"))))
    }

    pub fn calls(&self) -> usize {
        self.calls.load(SeqCst)
    }

    /// The calls that have neither ended nor been dropped.
    pub fn running(&self) -> usize {
        Arc::strong_count(&self.running) - 1
    }
}

/// When each call began, and for which key.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<(Instant, u32)>>>);

impl Log {
    /// As [`Origin::new`], with its calls logged here.
    pub fn origin<F>(
        &self,
        script: impl Fn(usize, u32) -> F + Clone + Send + Sync + 'static,
    ) -> Origin
    where
        F: Future<Output = Answer> + Send + 'static,
    {
        let log = self.clone();
        Origin::new(move |call, key| {
            log.0.lock().unwrap().push((Instant::now(), key));
            script(call, key)
        })
    }

    /// An origin that answers with the number of the call, after `delay`.
    pub fn numbers(&self, delay: Duration) -> Origin {
        self.origin(move |call, _| after(delay, Ok(call.to_string())))
    }

    pub fn times(&self) -> Vec<Instant> {
        self.0.lock().unwrap().iter().map(|(time, _)| *time).collect()
    }

    pub fn keys(&self) -> Vec<u32> {
        self.0.lock().unwrap().iter().map(|(_, key)| *key).collect()
    }

    /// The most calls that began within any `window`.
    pub fn peak(&self, window: Duration) -> usize {
        let times = self.times();
        let within = |(first, start): (usize, &Instant)| {
            times[first..].partition_point(|time| *time < *start + window)
        };
        times.iter().enumerate().map(within).max().unwrap_or(0)
    }
}

pub async fn after<T>(delay: Duration, value: T) -> T {
    if !delay.is_zero() {
        sleep(delay).await;
    }
    value
}

pub async fn get(service: &Svc, key: u32) -> Answer {
    service.clone().oneshot(key).await
}

pub fn start(service: &Svc, key: u32) -> JoinHandle<Answer> {
    tokio::spawn(service.clone().oneshot(key))
}

pub fn crowd(service: &Svc, key: u32, size: usize) -> Vec<JoinHandle<Answer>> {
    (0..size).map(|_| start(service, key)).collect()
}

/// What each request got: its text, `error` or `panic`.
pub async fn outcomes(requests: Vec<JoinHandle<Answer>>) -> Vec<String> {
    let mut outcomes = Vec::new();
    for request in requests {
        outcomes
            .push(request.await.map_or("panic".into(), |answer| answer.unwrap_or("error".into())));
    }
    outcomes
}

/// A one-minute lifetime with no chance in it.
#[derive(Clone)]
pub struct Options {
    pub ttl: Option<Duration>,
    pub jitter: f64,
    pub beta: f64,
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
    pub fill_timeout: Duration,
    pub max_background: usize,
    pub bytes: usize,
    pub budget: Option<OriginBudget>,
    pub breaker: Option<CircuitBreaker>,
    pub is_adaptive: bool,
    pub replica_lag: Duration,
    #[cfg(feature = "redis")]
    pub redis: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            ttl: Some(secs(60)),
            jitter: 0.0,
            beta: 0.0,
            stale_while_revalidate: None,
            stale_if_error: None,
            fill_timeout: secs(30),
            max_background: 64,
            bytes: 256 << 20,
            budget: None,
            breaker: None,
            is_adaptive: true,
            replica_lag: Duration::ZERO,
            #[cfg(feature = "redis")]
            redis: None,
        }
    }
}

/// The README's guard: the crate's own defaults, with a lifetime of one minute.
pub fn readme() -> Options {
    Options { jitter: 0.2, beta: 1.0, ..Options::default() }
}

#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Keyed,
    Cache,
    Http,
    #[cfg(feature = "grpc")]
    Grpc,
}

pub const PROTOCOLS: [Protocol; 3 + cfg!(feature = "grpc") as usize] = [
    Protocol::Keyed,
    Protocol::Cache,
    Protocol::Http,
    #[cfg(feature = "grpc")]
    Protocol::Grpc,
];

#[derive(Clone, Copy, Debug)]
pub enum Purge {
    Key(u32),
    Tag(u32),
    All,
}

/// A guard of any protocol.
pub enum Rig {
    Keyed(StampedeGuardLayer<Keyed<u32, u32, String>>),
    Cache(Cache<u32, String>),
    Http(StampedeGuardLayer),
    #[cfg(feature = "grpc")]
    Grpc(StampedeGuardLayer<Grpc>),
}

macro_rules! with_guard {
    ($rig:expr, $guard:ident => $action:expr) => {
        match $rig {
            Rig::Keyed($guard) | Rig::Cache($guard) => $action,
            Rig::Http($guard) => $action,
            #[cfg(feature = "grpc")]
            Rig::Grpc($guard) => $action,
        }
    };
}

impl Rig {
    pub fn wrap(&self, inner: Svc) -> Svc {
        match self {
            Self::Keyed(guard) => Svc::new(guard.layer(inner).map_err(BoxError::from)),
            Self::Cache(cache) => as_function(cache.clone(), inner),
            Self::Http(guard) => over_http(guard, inner),
            #[cfg(feature = "grpc")]
            Self::Grpc(guard) => over_grpc(guard, inner),
        }
    }

    pub async fn purge(&self, purge: Purge) {
        self.invalidate(purge, false).await;
    }

    pub async fn purge_softly(&self, purge: Purge) {
        self.invalidate(purge, true).await;
    }

    async fn invalidate(&self, purge: Purge, soft: bool) {
        macro_rules! run {
            ($invalidation:expr) => {
                if soft { $invalidation.soft() } else { $invalidation }.await.unwrap()
            };
        }
        match (purge, self) {
            (Purge::Key(key), Self::Keyed(guard) | Self::Cache(guard)) => {
                run!(guard.invalidate(&key))
            }
            (Purge::Key(key), Self::Http(guard)) => run!(guard.invalidate_path(format!("/{key}"))),
            #[cfg(feature = "grpc")]
            (Purge::Key(id), Self::Grpc(guard)) => {
                run!(guard.invalidate_message(METHOD, ProductId { id }.encode_to_vec()))
            }
            (Purge::Tag(key), _) => {
                with_guard!(self, guard => run!(guard.invalidate_tag(format!("key:{key}"))))
            }
            (Purge::All, _) => with_guard!(self, guard => run!(guard.clear())),
        }
    }

    pub fn warm(&self, service: &Svc, keys: impl IntoIterator<Item = u32>) -> Warming {
        with_guard!(self, guard => guard.warm(service.clone(), keys))
    }

    pub fn keep_warm(&self, service: &Svc, key: u32) -> KeepWarm {
        with_guard!(self, guard => guard.keep_warm(service.clone(), move || key))
    }

    pub async fn insert(&self, id: u32, text: &str) -> WarmOutcome {
        match self {
            Self::Keyed(guard) | Self::Cache(guard) => guard.insert(id, text.to_owned()).await,
            Self::Http(guard) => {
                guard.insert(http_request(id), Response::new(text.to_owned())).await
            }
            #[cfg(feature = "grpc")]
            Self::Grpc(guard) => {
                let request =
                    Grpc::request(format!("http://shop{METHOD}"), ProductId { id }.encode_to_vec());
                guard
                    .insert(
                        request.unwrap(),
                        Grpc::response(Product { id, name: text.into() }.encode_to_vec()),
                    )
                    .await
            }
        }
    }

    pub fn stats(&self) -> Stats {
        with_guard!(self, guard => guard.stats())
    }

    pub async fn shutdown(&self, grace: Duration) {
        with_guard!(self, guard => guard.shutdown(grace).await);
    }
}

/// Finishes a builder of any protocol.
macro_rules! build {
    ($builder:expr, $options:ident) => {{
        let mut builder = $builder
            .jitter($options.jitter)
            .early_refresh($options.beta)
            .fill_timeout($options.fill_timeout)
            .max_background($options.max_background)
            .capacity($options.bytes)
            .replica_lag($options.replica_lag)
            .seed(7);
        if !$options.is_adaptive {
            builder = builder.without_adaptive_limit();
        }
        if let Some(ttl) = $options.ttl {
            builder = builder.ttl(ttl);
        }
        if let Some(window) = $options.stale_while_revalidate {
            builder = builder.stale_while_revalidate(window);
        }
        if let Some(window) = $options.stale_if_error {
            builder = builder.stale_if_error(window);
        }
        if let Some(budget) = $options.budget {
            builder = builder.budget(budget);
        }
        if let Some(breaker) = $options.breaker {
            builder = builder.circuit_breaker(breaker);
        }
        #[cfg(feature = "redis")]
        if let Some(url) = $options.redis {
            builder = builder.redis(url, "test");
        }
        builder.build()
    }};
}

impl Protocol {
    pub fn rig(self, options: Options) -> Rig {
        match self {
            Self::Keyed | Self::Cache => {
                let builder = Cache::builder()
                    .share_if(|text: &String| !text.starts_with(PRIVATE))
                    .weigher(String::capacity)
                    .tags(|key, _| tags(*key));
                (if let Self::Keyed = self { Rig::Keyed } else { Rig::Cache })(build!(
                    builder, options
                ))
            }
            Self::Http => Rig::Http(build!(StampedeGuardLayer::http(), options)),
            #[cfg(feature = "grpc")]
            Self::Grpc => Rig::Grpc(build!(StampedeGuardLayer::grpc([METHOD]), options)),
        }
    }

    /// A guard, and `origin` behind it.
    pub fn set_up(self, options: Options, origin: &Origin) -> (Rig, Svc) {
        let rig = self.rig(options);
        let service = rig.wrap(origin.service.clone());
        (rig, service)
    }

    pub fn guard(self, options: Options, origin: &Origin) -> Svc {
        self.set_up(options, origin).1
    }
}

fn tags(key: u32) -> [String; 2] {
    ["all".into(), format!("key:{key}")]
}

fn as_function(cache: Cache<u32, String>, inner: Svc) -> Svc {
    Svc::new(service_fn(move |key| {
        let (cache, inner) = (cache.clone(), inner.clone());
        async move { Ok(cache.get_with(&key, move || inner.oneshot(key)).await?) }
    }))
}

fn http_request(key: u32) -> Request<Body> {
    Request::get(format!("http://shop/{key}")).body(Body::empty()).unwrap()
}

fn over_http(layer: &StampedeGuardLayer, inner: Svc) -> Svc {
    let server = service_fn(move |request: Request<Body>| {
        let key = request.uri().path()[1..].parse().unwrap();
        let answer = inner.clone().oneshot(key);
        async move {
            let text = answer.await?;
            let mut response = Response::builder().extension(Tags::new(tags(key)));
            if text.starts_with(PRIVATE) {
                response = response.header("cache-control", "private");
            }
            Ok::<_, BoxError>(response.body(Body::from(text))?)
        }
    });
    let client = layer.layer(server).map_request(http_request);
    Svc::new(client.and_then(|response: Response<GuardBody<Body>>| async move {
        if response.status() != StatusCode::OK {
            return Err(response.status().to_string().into());
        }
        Ok(String::from_utf8(response.into_body().collect().await?.to_bytes().into())?)
    }))
}

#[cfg(feature = "grpc")]
const METHOD: &str = "/shop.Catalog/GetProduct";

/// Serves products named by a [`Svc`].
#[cfg(feature = "grpc")]
pub struct Shop(pub Svc);

#[cfg(feature = "grpc")]
#[tonic::async_trait]
impl Catalog for Shop {
    async fn get_product(
        &self,
        request: tonic::Request<ProductId>,
    ) -> tonic::Result<tonic::Response<Product>> {
        let id = request.get_ref().id;
        let name =
            get(&self.0, id).await.map_err(|error| Status::unavailable(error.to_string()))?;
        let is_private = name.starts_with(PRIVATE);
        let mut response = tonic::Response::new(Product { id, name });
        response.extensions_mut().insert(Tags::new(tags(id)));
        if is_private {
            response.extensions_mut().insert(Share::Never);
        }
        Ok(response)
    }
}

/// tonic's own client and server, with no socket between them, so that time can be paused.
#[cfg(feature = "grpc")]
fn over_grpc(layer: &StampedeGuardLayer<Grpc>, inner: Svc) -> Svc {
    let server = BoxCloneSyncService::new(layer.layer(CatalogServer::new(Shop(inner))));
    let client = tonic::client::Grpc::with_origin(server, http::Uri::from_static("http://shop"));
    Svc::new(service_fn(move |id| {
        let mut client = client.clone();
        async move {
            let (request, path) = (tonic::Request::new(ProductId { id }), METHOD.try_into()?);
            let response = client
                .unary::<_, Product, _>(request, path, tonic_prost::ProstCodec::default())
                .await?;
            Ok(response.into_inner().name)
        }
    }))
}

/// Makes each `async fn(Protocol)` a test of every protocol, on paused time.
#[macro_export]
macro_rules! for_every_protocol {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[tokio::test(start_paused = true)]
            async fn keyed() {
                super::$test($crate::rig::Protocol::Keyed).await;
            }

            #[tokio::test(start_paused = true)]
            async fn cache() {
                super::$test($crate::rig::Protocol::Cache).await;
            }

            #[tokio::test(start_paused = true)]
            async fn http() {
                super::$test($crate::rig::Protocol::Http).await;
            }

            #[cfg(feature = "grpc")]
            #[tokio::test(start_paused = true)]
            async fn grpc() {
                super::$test($crate::rig::Protocol::Grpc).await;
            }
        }
    )+};
}
