//! A catalog whose handlers wait until the test lets them answer.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use catalog::catalog_client::CatalogClient;
use catalog::catalog_server::{Catalog, CatalogServer};
use catalog::{Product, ProductId};
use futures_util::StreamExt;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tonic::codec::CompressionEncoding;
use tonic::codegen::BoxStream;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Request, Response, Result, Streaming};
use tower::{Layer, Service};
use tower_stampede::{Builder, Grpc, StampedeGuardLayer};

pub const GET_PRODUCT: &str = "/shop.Catalog/GetProduct";

pub type Client = CatalogClient<Channel>;

pub fn guard() -> Builder<Grpc> {
    StampedeGuardLayer::grpc([GET_PRODUCT]).ttl(Duration::from_secs(3600))
}

type Script = dyn Fn(usize, &Request<ProductId>) -> Result<Response<Product>> + Send + Sync;

#[derive(Clone)]
pub struct Shop {
    script: Arc<Script>,
    calls: Arc<AtomicUsize>,
    /// Requests that have reached the server, or been given up.
    arrived: watch::Sender<usize>,
    is_open: watch::Sender<bool>,
}

impl Shop {
    /// `script` gets the number of the call, from 1.
    pub fn new(
        script: impl Fn(usize, &Request<ProductId>) -> Result<Response<Product>> + Send + Sync + 'static,
    ) -> Self {
        Self {
            script: Arc::new(script),
            calls: Arc::default(),
            arrived: watch::Sender::new(0),
            is_open: watch::Sender::new(true),
        }
    }

    /// Names its products `v1`, `v2` and so on.
    pub fn versions() -> Self {
        Self::new(|call, request| named(request, format!("v{call}")))
    }

    pub fn calls(&self) -> usize {
        self.calls.load(SeqCst)
    }

    pub fn service(&self) -> CatalogServer<Self> {
        let gzip = CompressionEncoding::Gzip;
        CatalogServer::new(self.clone()).accept_compressed(gzip).send_compressed(gzip)
    }

    pub async fn behind(&self, guard: &StampedeGuardLayer<Grpc>) -> Client {
        CatalogClient::new(self.serve(guard.layer(self.service())).await)
    }

    /// Serves `service`, and counts each request once its body has been read.
    pub async fn serve<S, B>(&self, service: S) -> Channel
    where
        S: Service<
                http::Request<tonic::body::Body>,
                Response = http::Response<B>,
                Error = Infallible,
                Future: Send,
            > + Clone
            + Send
            + 'static,
        B: http_body::Body<Data = bytes::Bytes, Error: Into<tower::BoxError>> + Send + 'static,
    {
        let arrived = self.arrived.clone();
        let counted = tower::service_fn(move |request: http::Request<tonic::body::Body>| {
            let (head, body) = request.into_parts();
            let token = Arrival(arrived.clone());
            let body = http_body_util::BodyExt::map_frame(body, move |frame| (frame, &token).0);
            tower::ServiceExt::oneshot(
                service.clone(),
                http::Request::from_parts(head, tonic::body::Body::new(body)),
            )
        });
        listen(|incoming| {
            Server::builder().max_concurrent_streams(2000).serve_with_incoming(counted, incoming)
        })
        .await
    }

    pub fn close(&self) {
        self.arrived.send_replace(0);
        self.is_open.send_replace(false);
    }

    /// Waits until `count` requests have arrived since `close`, and each has found its place.
    pub async fn await_arrivals(&self, count: usize) {
        self.arrived.subscribe().wait_for(|arrived| *arrived >= count).await.unwrap();
    }

    pub fn open(&self) {
        self.is_open.send_replace(true);
    }

    /// What `size` calls get, when all have arrived before any is answered.
    pub async fn crowd(&self, client: &Client, size: usize) -> Vec<String> {
        self.close();
        let calls: Vec<_> = (0..size).map(|_| start(client, ProductId { id: 1 })).collect();
        self.await_arrivals(size).await;
        self.open();
        outcomes(calls).await
    }
}

struct Arrival(watch::Sender<usize>);

impl Drop for Arrival {
    fn drop(&mut self) {
        self.0.send_modify(|arrived| *arrived += 1);
    }
}

/// Starts a server on a free loopback port, and connects to it.
pub async fn listen<F: Future<Output: Send> + Send + 'static>(
    serve: impl FnOnce(TcpIncoming) -> F,
) -> Channel {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
    let url = format!("http://{}", incoming.local_addr().unwrap());
    tokio::spawn(serve(incoming));
    Channel::from_shared(url).unwrap().connect().await.unwrap()
}

pub fn named(request: &Request<ProductId>, name: String) -> Result<Response<Product>> {
    Ok(Response::new(Product { id: request.get_ref().id, name }))
}

/// A product's name, or the name of the error's code.
pub fn outcome(result: Result<Response<Product>>) -> String {
    result.map_or_else(|status| format!("{:?}", status.code()), |product| product.into_inner().name)
}

pub fn start(
    client: &Client,
    request: impl tonic::IntoRequest<ProductId> + Send + 'static,
) -> JoinHandle<String> {
    let mut client = client.clone();
    tokio::spawn(async move { outcome(client.get_product(request).await) })
}

pub async fn get(client: &Client, id: u32) -> String {
    start(client, ProductId { id }).await.unwrap()
}

pub async fn outcomes(calls: Vec<JoinHandle<String>>) -> Vec<String> {
    futures_util::future::try_join_all(calls).await.unwrap()
}

pub fn with_metadata(name: &'static str, value: &str) -> Request<ProductId> {
    let mut request = Request::new(ProductId { id: 1 });
    request.metadata_mut().insert(name, value.parse().unwrap());
    request
}

#[tonic::async_trait]
impl Catalog for Shop {
    async fn get_product(&self, request: Request<ProductId>) -> Result<Response<Product>> {
        let call = self.calls.fetch_add(1, SeqCst) + 1;
        self.is_open.subscribe().wait_for(|is_open| *is_open).await.unwrap();
        (self.script)(call, &request)
    }

    async fn get_stock(&self, request: Request<ProductId>) -> Result<Response<Product>> {
        self.get_product(request).await
    }

    async fn rename(&self, request: Request<Product>) -> Result<Response<Product>> {
        self.get_product(request.map(|product| ProductId { id: product.id })).await
    }

    /// Sends as many products as the id says, or for 0 sends one and stays open.
    async fn watch(&self, request: Request<ProductId>) -> Result<Response<BoxStream<Product>>> {
        let count = request.get_ref().id as usize;
        let product = self.get_product(request).await?.into_inner();
        let products = futures_util::stream::repeat(Ok(product)).take(count.max(1));
        Ok(Response::new(if count == 0 {
            products.chain(futures_util::stream::pending()).boxed()
        } else {
            products.boxed()
        }))
    }

    async fn total(&self, request: Request<Streaming<ProductId>>) -> Result<Response<Product>> {
        let id = request.into_inner().fold(0, async |sum, next| sum + next.unwrap().id).await;
        self.get_product(Request::new(ProductId { id })).await
    }

    async fn browse(
        &self,
        request: Request<Streaming<ProductId>>,
    ) -> Result<Response<BoxStream<Product>>> {
        self.calls.fetch_add(1, SeqCst);
        let echo = |next: Result<ProductId>| Ok(Product { id: next?.id, name: String::new() });
        Ok(Response::new(request.into_inner().map(echo).boxed()))
    }
}
