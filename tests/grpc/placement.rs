//! Each place that the layer can go.

use std::time::Duration;

use axum::routing::get as get_route;
use catalog::ProductId;
use catalog::catalog_client::CatalogClient;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Server;
use tonic::{Request, Status};
use tower::{Layer, ServiceExt};

use crate::shop::*;

async fn assert_guarded(client: Client, shop: &Shop) {
    assert_eq!(
        outcomes((0..50).map(|_| start(&client, ProductId { id: 1 })).collect()).await,
        ["v1"; 50]
    );
    assert_eq!((get(&client, 1).await.as_str(), shop.calls()), ("v1", 1));
}

#[tokio::test]
async fn on_a_whole_server() {
    let shop = Shop::versions();
    let server = Server::builder().layer(guard().build()).add_service(shop.service());
    assert_guarded(
        CatalogClient::new(listen(|incoming| server.serve_with_incoming(incoming)).await),
        &shop,
    )
    .await;
}

#[tokio::test]
async fn around_one_service_inside_its_interceptor() {
    let shop = Shop::versions();
    let check = |request: Request<()>| match request.metadata().get("authorization") {
        Some(token) if token == "wrong" => Err(Status::unauthenticated("who?")),
        _ => Ok(request),
    };
    let guarded = guard().ignore_header("authorization").build().layer(shop.service());
    let server = Server::builder().add_service(InterceptedService::new(guarded, check));
    let client = CatalogClient::new(listen(|incoming| server.serve_with_incoming(incoming)).await);
    assert_guarded(client.clone(), &shop).await;
    let calls =
        ["right", "wrong"].map(|token| start(&client, with_metadata("authorization", token)));
    assert_eq!(outcomes(calls.into()).await, ["v1", "Unauthenticated"]);
}

#[tokio::test]
async fn on_an_axum_router_that_also_serves_pages() {
    let shop = Shop::versions();
    let pages = tower_stampede::StampedeGuardLayer::http().ttl(Duration::MAX).build();
    let app = Routes::new(shop.service())
        .into_axum_router()
        .route("/", get_route(async || "a page"))
        .layer(guard().build())
        .layer(pages);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app.clone()).into_future());
    for _connection in 0..2 {
        assert_guarded(CatalogClient::connect(url.clone()).await.unwrap(), &shop).await;
    }
    let page = app.oneshot(http::Request::new(axum::body::Body::empty())).await.unwrap();
    assert_eq!(page.headers()["cache-status"], "stampede; fwd=miss; stored");
}

#[tokio::test]
async fn around_channels_to_different_backends() {
    let guard = guard().build();
    let mut backends = Vec::new();
    for name in ["east", "west"] {
        let shop = Shop::new(move |_, request| named(request, name.into()));
        backends.push((name, guard.layer(shop.serve(shop.service()).await), shop));
    }
    for (name, channel, shop) in backends {
        let ask = async |_| {
            outcome(CatalogClient::new(channel.clone()).get_product(ProductId { id: 1 }).await)
        };
        assert_eq!(futures_util::future::join_all((0..50).map(ask)).await, [name; 50]);
        let mut intercepted = CatalogClient::with_interceptor(channel.clone(), Ok);
        assert_eq!(
            (outcome(intercepted.get_product(ProductId { id: 1 }).await).as_str(), shop.calls()),
            (name, 1)
        );
        // A channel overrides the origin, so an equal one proves nothing.
        let mut elsewhere = CatalogClient::with_origin(channel, "http://same".parse().unwrap());
        assert_eq!(outcome(elsewhere.get_product(ProductId { id: 1 }).await), name);
    }
}

#[tokio::test]
async fn a_server_and_a_client_can_be_warmed() {
    use prost::Message;
    use tower_stampede::{Grpc, WarmOutcome};

    let (shop, layer) = (Shop::versions(), guard().build());
    let service = layer.layer(shop.service());
    let incoming = tonic::transport::server::TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", incoming.local_addr().unwrap());
    let requests = [&url, ""].map(|url| {
        Grpc::request(format!("{url}{GET_PRODUCT}"), ProductId { id: 1 }.encode_to_vec()).unwrap()
    });
    assert_eq!(
        layer.warm(service.clone(), requests).await.outcomes(),
        [WarmOutcome::Stored, WarmOutcome::NoHost]
    );
    tokio::spawn(Server::builder().serve_with_incoming(service, incoming));
    assert_guarded(CatalogClient::connect(url).await.unwrap(), &shop).await;

    let shop = Shop::versions();
    let client = CatalogClient::new(layer.layer(shop.serve(shop.service()).await));
    let ask = tower::service_fn(move |id| {
        let mut client = client.clone();
        async move { client.get_product(ProductId { id }).await }
    });
    assert_eq!(layer.warm(ask.clone(), [1]).await.outcomes(), [WarmOutcome::Stored]);
    assert_eq!((outcome(ask.oneshot(1).await).as_str(), shop.calls()), ("v1", 1));
}
