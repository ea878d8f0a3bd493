//! All three kinds of streaming work, whether left alone or named.

use std::time::Duration;

use catalog::ProductId;
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tower_stampede::StampedeGuardLayer;

use crate::shop::*;

/// Runs `test` with the streaming methods unnamed, then named.
async fn both_ways(test: impl AsyncFn(Shop, Client, bool)) {
    let streaming = ["Watch", "Total", "Browse"].map(|name| format!("/shop.Catalog/{name}"));
    let named = StampedeGuardLayer::grpc(streaming)
        .ttl(Duration::MAX)
        .stream_after(Duration::from_millis(50));
    for (guard, is_named) in [(guard(), false), (named, true)] {
        let shop = Shop::versions();
        let client = shop.behind(&guard.build()).await;
        tokio::time::timeout(Duration::from_secs(20), test(shop, client, is_named))
            .await
            .expect("a stream hung");
    }
}

#[tokio::test]
async fn server_streams_flow() {
    both_ways(async |shop, client, is_named| {
        for name in ["v1", if is_named { "v1" } else { "v2" }] {
            let response = client.clone().watch(ProductId { id: 3 }).await.unwrap();
            assert_eq!(response.metadata().contains_key("cache-status"), is_named);
            assert_eq!(
                response
                    .into_inner()
                    .map(|product| product.unwrap().name)
                    .collect::<Vec<_>>()
                    .await,
                [name; 3]
            );
        }
        let listen = async |_| {
            let mut endless = client.clone().watch(ProductId { id: 0 }).await.unwrap().into_inner();
            endless.message().await.unwrap().unwrap();
            endless
        };
        let _still_open = futures_util::future::join_all((0..5).map(listen)).await;
        assert!(is_named || shop.calls() == 7);
    })
    .await;
}

#[tokio::test]
async fn a_crowd_for_a_named_server_stream_makes_one_call_and_does_not_wait_for_its_end() {
    let guard =
        StampedeGuardLayer::grpc(["/shop.Catalog/Watch"]).check_against(catalog::DESCRIPTORS);
    let shop = Shop::versions();
    let client = shop.behind(&guard.stream_after(Duration::from_secs(60)).build()).await;
    let listen = async |_| {
        let mut endless = client.clone().watch(ProductId { id: 0 }).await.unwrap().into_inner();
        (endless.message().await.unwrap().unwrap().name, endless)
    };
    let listeners = futures_util::future::join_all((0..20).map(listen)).await;
    assert!(listeners.iter().all(|(name, _)| name == "v1") && shop.calls() == 1);
}

#[tokio::test]
async fn client_streams_arrive_whole() {
    both_ways(async |_, mut client, _| {
        for name in ["v1", "v2"] {
            let total = client
                .total(stream::iter((1..=4).map(|id| ProductId { id })))
                .await
                .unwrap()
                .into_inner();
            assert_eq!((total.id, total.name.as_str()), (10, name));
        }
    })
    .await;
}

#[tokio::test]
async fn a_conversation_goes_turn_by_turn() {
    both_ways(async |_, mut client, _| {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        sender.send(ProductId { id: 0 }).unwrap();
        let mut answers = client
            .browse(stream::poll_fn(move |cx| receiver.poll_recv(cx)))
            .await
            .unwrap()
            .into_inner();
        for id in 0..5 {
            assert_eq!(answers.message().await.unwrap().unwrap().id, id);
            sender.send(ProductId { id: id + 1 }).unwrap();
        }
    })
    .await;
}
