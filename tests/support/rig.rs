//! One scripted origin behind any protocol, so that each promise is tested once for all of them.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use axum::body::Body;
use catalog::catalog_server::{Catalog, CatalogServer};
use catalog::{Product, ProductId};
use futures_util::future::BoxFuture;
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use prost::Message;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tonic::Status;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_stampede::{Grpc, GuardBody, Share, StampedeGuardLayer, Tags};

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

#[derive(Clone)]
pub struct Origin {
    pub service: Svc,
    calls: Arc<AtomicUsize>,
}

impl Origin {
    /// `script` gets the number of the call, from 1, and the key.
    pub fn new<F>(script: impl Fn(usize, u32) -> F + Clone + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Answer> + Send + 'static,
    {
        let calls = Arc::new(AtomicUsize::new(0));
        let counter = calls.clone();
        let service =
            Svc::new(service_fn(move |key| script(counter.fetch_add(1, SeqCst) + 1, key)));
        Self { service, calls }
    }

    /// Answers `v1`, `v2` and so on, each after `delay`.
    pub fn versions(delay: Duration) -> Self {
        Self::new(move |call, _| after(delay, Ok(format!("v{call}"))))
    }

    pub fn calls(&self) -> usize {
        self.calls.load(SeqCst)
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
#[derive(Clone, Copy)]
pub struct Options {
    pub ttl: Option<Duration>,
    pub jitter: f64,
    pub beta: f64,
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
    pub fill_timeout: Duration,
    pub max_background: usize,
    pub bytes: usize,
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
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Keyed,
    Http,
    Grpc,
}

pub const PROTOCOLS: [Protocol; 3] = [Protocol::Keyed, Protocol::Http, Protocol::Grpc];

#[derive(Clone, Copy, Debug)]
pub enum Purge {
    Key(u32),
    Tag(u32),
    All,
}

pub struct Rig {
    wrap: Box<dyn Fn(Svc) -> Svc>,
    purge: Box<dyn Fn(Purge, bool) -> BoxFuture<'static, ()>>,
}

impl Rig {
    pub fn wrap(&self, inner: Svc) -> Svc {
        (self.wrap)(inner)
    }

    pub async fn purge(&self, purge: Purge) {
        (self.purge)(purge, false).await;
    }

    pub async fn purge_softly(&self, purge: Purge) {
        (self.purge)(purge, true).await;
    }
}

/// Finishes a builder of any protocol into a [`Rig`].
macro_rules! rig {
    ($builder:expr, $options:ident, $wrap:expr, |$guard:ident, $key:ident| $invalidate:expr) => {{
        let mut builder = $builder
            .jitter($options.jitter)
            .early_refresh($options.beta)
            .fill_timeout($options.fill_timeout)
            .max_background($options.max_background)
            .capacity($options.bytes)
            .seed(7);
        if let Some(ttl) = $options.ttl {
            builder = builder.ttl(ttl);
        }
        if let Some(window) = $options.stale_while_revalidate {
            builder = builder.stale_while_revalidate(window);
        }
        if let Some(window) = $options.stale_if_error {
            builder = builder.stale_if_error(window);
        }
        let $guard = builder.build();
        let layer = $guard.clone();
        let purge = move |purge, soft| -> BoxFuture<'static, ()> {
            let invalidation = match purge {
                Purge::Key($key) => $invalidate,
                Purge::Tag(key) => $guard.invalidate_tag(format!("key:{key}")),
                Purge::All => $guard.clear(),
            };
            let invalidation = if soft { invalidation.soft() } else { invalidation };
            Box::pin(async { invalidation.await.unwrap() })
        };
        Rig { wrap: Box::new(move |inner| $wrap(&layer, inner)), purge: Box::new(purge) }
    }};
}

impl Protocol {
    pub fn rig(self, options: Options) -> Rig {
        match self {
            Self::Keyed => rig!(
                StampedeGuardLayer::keyed(|key: &u32| Some(*key))
                    .share_if(|text: &String| !text.starts_with(PRIVATE))
                    .weigher(String::capacity)
                    .tags(|key, _| tags(*key)),
                options,
                over_keyed,
                |guard, key| guard.invalidate(&key)
            ),
            Self::Http => rig!(StampedeGuardLayer::http(), options, over_http, |guard, key| guard
                .invalidate_path(format!("/{key}"))),
            Self::Grpc => {
                rig!(StampedeGuardLayer::grpc([METHOD]), options, over_grpc, |guard, id| guard
                    .invalidate_message(METHOD, ProductId { id }.encode_to_vec()))
            }
        }
    }

    pub fn guard(self, options: Options, origin: &Origin) -> Svc {
        self.rig(options).wrap(origin.service.clone())
    }
}

fn tags(key: u32) -> [String; 2] {
    ["all".into(), format!("key:{key}")]
}

fn over_keyed(
    layer: &StampedeGuardLayer<tower_stampede::Keyed<u32, u32, String>>,
    inner: Svc,
) -> Svc {
    Svc::new(layer.layer(inner).map_err(BoxError::from))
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
    let client = layer
        .layer(server)
        .map_request(|key: u32| Request::get(format!("/{key}")).body(Body::empty()).unwrap());
    Svc::new(client.and_then(|response: Response<GuardBody<Body>>| async move {
        if response.status() != StatusCode::OK {
            return Err(response.status().to_string().into());
        }
        Ok(String::from_utf8(response.into_body().collect().await?.to_bytes().into())?)
    }))
}

const METHOD: &str = "/shop.Catalog/GetProduct";

/// Serves products named by a [`Svc`].
pub struct Shop(pub Svc);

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
            async fn http() {
                super::$test($crate::rig::Protocol::Http).await;
            }

            #[tokio::test(start_paused = true)]
            async fn grpc() {
                super::$test($crate::rig::Protocol::Grpc).await;
            }
        }
    )+};
}
