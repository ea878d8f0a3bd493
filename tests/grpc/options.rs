//! Naming methods.

use std::time::Duration;

use catalog::catalog_client::CatalogClient;
use catalog::{DESCRIPTORS, Product, ProductId};
use tower::Layer;
use tower_stampede::{Builder, Grpc, StampedeGuardLayer};

use crate::shop::*;

/// Whether GetProduct, GetStock and Rename are still stored after `pause`.
async fn stored_after(guard: Builder<Grpc>, pause: Duration) -> [bool; 3] {
    let mut client = CatalogClient::new(guard.build().layer(Shop::versions().service()));
    let mut ask = async || {
        let id = ProductId { id: 1 };
        [
            client.get_product(id).await,
            client.get_stock(id).await,
            client.rename(Product::default()).await,
        ]
        .map(outcome)
    };
    let first = ask().await;
    tokio::time::sleep(pause).await;
    let second = ask().await;
    [0, 1, 2].map(|index| first[index] == second[index])
}

#[tokio::test(start_paused = true)]
async fn a_name_is_found_however_it_is_spelled() {
    for name in [
        GET_PRODUCT,
        " shop.Catalog/GetProduct ",
        "shop.Catalog.GetProduct",
        ".shop.Catalog.GetProduct",
        "shop.catalog/get_product",
    ] {
        let guard = StampedeGuardLayer::grpc([name]).check_against(DESCRIPTORS).ttl(Duration::MAX);
        assert_eq!(stored_after(guard, Duration::ZERO).await, [true, false, false], "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn descriptors_name_the_reads_and_each_may_have_its_lifetimes() {
    let guard = || {
        StampedeGuardLayer::grpc_from_descriptors(DESCRIPTORS)
            .method("shop.Catalog/GetStock", |method| method.ttl(Duration::from_secs(5)))
            .ttl(Duration::from_secs(60))
            .stale_while_revalidate(Duration::ZERO)
    };
    assert_eq!(stored_after(guard(), Duration::from_secs(1)).await, [true, true, false]);
    assert_eq!(stored_after(guard(), Duration::from_secs(7)).await, [true, false, false]);
}

#[test]
fn mistakes_are_named() {
    let named = |name| StampedeGuardLayer::grpc([name]);
    let cases = [
        (named("GetProduct"), "\"GetProduct\" is not a method name"),
        (named("/shop.Catalog"), "is not a method name"),
        (named("/shop.Catalog/"), "is not a method name"),
        (named("/shop.Catalog/*"), "is not a method name"),
        (named("/a/b/c"), "is not a method name"),
        (StampedeGuardLayer::grpc([""; 0]), "no method"),
        (named("/shop.Catalog/Total").check_against(DESCRIPTORS), "takes a stream of requests"),
        (named("/Catalog/GetProduct").check_against(DESCRIPTORS), "is not in the descriptors"),
        (
            StampedeGuardLayer::grpc_from_descriptors(DESCRIPTORS)
                .method("shop.Catalog/Browse", |it| it),
            "takes a stream of requests",
        ),
        (
            StampedeGuardLayer::grpc_from_descriptors("syntax = \"proto3\";"),
            "not an encoded FileDescriptorSet",
        ),
        (StampedeGuardLayer::grpc_from_descriptors([]), "NO_SIDE_EFFECTS"),
        (guard().method(GET_PRODUCT, |method| method.jitter(-1.0)), "jitter"),
    ];
    for (builder, detail) in cases {
        let message = builder.try_build().unwrap_err().to_string();
        assert!(message.contains(detail), "{message}");
    }
}

#[tokio::test]
async fn invalidating_a_method_that_is_not_guarded_is_an_error() {
    let error = guard().build().invalidate_method("/shop.Catalog/GetProducts").await.unwrap_err();
    assert!(error.to_string().contains("not a guarded method"));
}

#[tokio::test(start_paused = true)]
async fn a_slip_in_a_name_is_pointed_out_once() {
    let cases = [
        ("/Catalog/GetProduct", 1),
        ("/shop.Catalog/GetProdcut", 1),
        (GET_PRODUCT, 0),
        ("/shop.Orders/GetProduct", 0),
    ];
    for (name, warnings) in cases {
        let calls = stored_after(StampedeGuardLayer::grpc([name]), Duration::ZERO);
        let lines = crate::log::lines_during(calls).await;
        assert_eq!(lines.len(), warnings, "{lines:?}");
        assert!(lines.iter().all(|line| line.contains(name) && line.contains(GET_PRODUCT)));
    }
}
