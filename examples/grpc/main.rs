//! A catalog server and a crowd of clients, without the guard and with it.
//!
//! ```sh
//! cargo run --release --example grpc --features grpc
//! cargo run --release --example grpc --features grpc -- --serve 127.0.0.1:50051
//! grpcurl -plaintext -v -d '{"id": 7}' 127.0.0.1:50051 shop.Catalog/GetProduct
//! ```

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use catalog::catalog_client::CatalogClient;
use catalog::catalog_server::{Catalog, CatalogServer};
use catalog::{DESCRIPTORS, Product, ProductId};
use clap::Parser;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};
use tower::BoxError;
use tower_stampede::{Grpc, StampedeGuardLayer, Tags};

const CROWD: u32 = 1000;
const PRODUCTS: u32 = 10;
const QUERY_TIME: Duration = Duration::from_millis(50);
/// The queries that the database runs at a time.
const POOL: usize = 20;

/// Sends a crowd at a gRPC catalog, without the guard and with it.
#[derive(Parser)]
struct Options {
    /// Only serve, with the guard and with reflection, on an address such as 127.0.0.1:50051
    #[arg(long, value_name = "ADDRESS")]
    serve: Option<SocketAddr>,
}

struct Shop {
    queries: AtomicUsize,
    pool: tokio::sync::Semaphore,
}

#[tonic::async_trait]
impl Catalog for Shop {
    async fn get_product(&self, request: Request<ProductId>) -> Result<Response<Product>, Status> {
        let id = request.into_inner().id;
        self.queries.fetch_add(1, Relaxed);
        let _connection = self.pool.acquire().await;
        tokio::time::sleep(QUERY_TIME).await;
        if !(1..=PRODUCTS).contains(&id) {
            return Err(Status::not_found(format!("there is no product {id}")));
        }
        let mut response = Response::new(Product { id, name: format!("Tea no. {id}") });
        response.extensions_mut().insert(Tags::new([format!("product:{id}")]));
        Ok(response)
    }
}

fn guard() -> StampedeGuardLayer<Grpc> {
    StampedeGuardLayer::grpc(["/shop.Catalog/GetProduct"]).ttl(Duration::from_secs(60)).build()
}

fn shop() -> Arc<Shop> {
    Arc::new(Shop { queries: AtomicUsize::new(0), pool: tokio::sync::Semaphore::new(POOL) })
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    if let Some(address) = Options::parse().serve {
        return serve(address).await;
    }
    println!(
        "{CROWD} clients ask for {PRODUCTS} products. A query takes {QUERY_TIME:?}, and {POOL} run at a time.\n"
    );
    for is_guarded in [false, true] {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?.with_nodelay(Some(true));
        let (address, shop) = (incoming.local_addr()?, shop());
        let catalog = CatalogServer::from_arc(shop.clone());
        let title = if is_guarded {
            tokio::spawn(Server::builder().layer(guard()).serve_with_incoming(catalog, incoming));
            "with the guard"
        } else {
            tokio::spawn(Server::builder().serve_with_incoming(catalog, incoming));
            "without the guard"
        };
        let time = crowd(address).await?;
        println!(
            "{title:<18}{:>5} handler calls, all answered in {:>4} ms",
            shop.queries.load(Relaxed),
            time.as_millis()
        );
    }
    Ok(())
}

async fn crowd(address: SocketAddr) -> Result<Duration, BoxError> {
    let client = CatalogClient::connect(format!("http://{address}")).await?;
    let began = Instant::now();
    let ask = |number| {
        let mut client = client.clone();
        async move { client.get_product(ProductId { id: 1 + number % PRODUCTS }).await }
    };
    for answer in (0..CROWD).map(ask).collect::<JoinSet<_>>().join_all().await {
        answer?;
    }
    Ok(began.elapsed())
}

async fn serve(address: SocketAddr) -> Result<(), BoxError> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
    };
    let incoming = TcpIncoming::bind(address)?.with_nodelay(Some(true));
    println!("serving shop.Catalog on {}", incoming.local_addr()?);
    Server::builder()
        .layer(guard())
        .add_service(CatalogServer::from_arc(shop()))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming(incoming)
        .await?;
    Ok(())
}
