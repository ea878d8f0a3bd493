//! A guarded gRPC service against a handler that returns a constant.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use catalog::catalog_server::{Catalog, CatalogServer};
use catalog::{Product, ProductId};
use futures_util::future::join_all;
use http::{Request, Response};
use http_body::Body;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tower::{Layer, Service};
use tower_stampede::{Builder, Grpc, StampedeGuardLayer};

use crate::harness::{Contender, Race, count_origin_call};
use crate::peers::TTL;

const METHOD: &str = "/shop.Catalog/GetProduct";
const AT_ONCE: usize = 64;

pub fn races() -> Vec<Race> {
    let beside_constant = |guarded: fn() -> Contender| {
        move || vec![direct("constant handler", constant(), |_| 7).calling_origin(), guarded()]
    };
    let hit = || direct("tower-stampede", guard().build().layer(constant()), |_| 7);
    let stale = || {
        let guard = guard().ttl(Duration::ZERO).stale_while_revalidate(TTL).max_background(0);
        direct("tower-stampede", guard.build().layer(constant()), |_| 7)
    };
    let bypass = || {
        let guard = StampedeGuardLayer::grpc(["/shop.Catalog/Other"]).build();
        direct("tower-stampede", guard.layer(constant()), |_| 7).calling_origin()
    };
    let miss = || {
        direct("tower-stampede", guard().build().layer(constant()), |number| number as u32)
            .calling_origin()
    };
    let over_loopback = || {
        vec![
            over_loopback("constant handler", constant(), false),
            over_loopback("tower-stampede", guard().build().layer(constant()), true),
        ]
    };
    vec![
        Race::new("gRPC hit", beside_constant(hit)),
        Race::new("gRPC stale hit", beside_constant(stale)),
        Race::new("gRPC bypass", beside_constant(bypass)),
        Race::new("gRPC miss, store full", beside_constant(miss)).warmed_by(100_000),
        Race::new("gRPC over loopback, 64 hits at once", over_loopback).warmed_by(100),
    ]
}

struct Constant(Product);

#[tonic::async_trait]
impl Catalog for Constant {
    async fn get_product(
        &self,
        _: tonic::Request<ProductId>,
    ) -> tonic::Result<tonic::Response<Product>> {
        count_origin_call();
        Ok(tonic::Response::new(self.0.clone()))
    }
}

fn constant() -> CatalogServer<Constant> {
    CatalogServer::new(Constant(Product { id: 7, name: "x".repeat(1024) }))
}

fn guard() -> Builder<Grpc> {
    StampedeGuardLayer::grpc([METHOD]).ttl(TTL)
}

/// Encoded here, so that a client's work hides less of the server's.
fn request(id: u32) -> Request<Full<Bytes>> {
    let varint = [0, 7, 14, 21].map(|shift| (id >> shift) as u8 | 0x80);
    Request::post(http::Uri::from_static("http://shop/shop.Catalog/GetProduct"))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(Full::from([b"\0\0\0\0\x06\x08", &varint[..], &[(id >> 28) as u8]].concat()))
        .unwrap()
}

/// Reads a whole response, and returns whether the guard served it.
async fn read(response: Response<impl Body>) -> bool {
    let is_shared = response.headers().contains_key("age");
    let body = response.into_body().collect().await.ok().unwrap();
    assert_eq!(body.trailers().unwrap()["grpc-status"], "0");
    is_shared
}

fn direct<S, B: Body>(name: &'static str, service: S, id: fn(u64) -> u32) -> Contender
where
    S: Service<Request<Full<Bytes>>, Response = Response<B>, Error = Infallible>
        + Clone
        + Sync
        + 'static,
{
    Contender::new(name, service, async move |service: &mut S, number| {
        _ = read(service.call(request(id(number))).await.unwrap()).await
    })
}

/// The server has one thread, and the client another.
fn over_loopback<S, B>(name: &'static str, service: S, should_hit: bool) -> Contender
where
    S: Service<
            Request<tonic::body::Body>,
            Response = Response<B>,
            Error = Infallible,
            Future: Send,
        > + Clone
        + Send
        + 'static,
    B: Body<Data = Bytes, Error: Into<tower::BoxError>> + Send + 'static,
{
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let incoming =
        runtime.block_on(async { TcpIncoming::bind(([127, 0, 0, 1], 0).into()) }).unwrap();
    let address = incoming.local_addr().unwrap();
    let server = Server::builder().serve_with_incoming(service, incoming.with_nodelay(Some(true)));
    std::thread::spawn(move || runtime.block_on(server));

    Contender::new(name, None, async move |connection: &mut Option<SendRequest<_>>, number| {
        let sender = match connection {
            Some(sender) => sender,
            None => connection.insert(connect(address).await),
        };
        let responses: Vec<_> = (0..AT_ONCE).map(|_| sender.send_request(request(7))).collect();
        let hits = join_all(
            responses.into_iter().map(async |response| read(response.await.unwrap()).await),
        )
        .await;
        assert!(number == 0 || hits == [should_hit; AT_ONCE]);
    })
}

async fn connect(address: SocketAddr) -> SendRequest<Full<Bytes>> {
    let stream = tokio::net::TcpStream::connect(address).await.unwrap();
    stream.set_nodelay(true).unwrap();
    let (sender, connection) = handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
    tokio::spawn(connection);
    sender
}
