//! Calls that write, and calls from browsers.

use catalog::Product;
use catalog::catalog_client::CatalogClient;
use http_body_util::BodyExt;
use tonic::Status;
use tonic::body::Body;
use tower::util::{BoxCloneService, MapResponse};
use tower::{Layer, ServiceExt};
use tower_stampede::GuardBody;

use crate::shop::*;

const RENAME: &str = "/shop.Catalog/Rename";

/// Product N has the tags `all` and `pN`. A write names the latter, or is refused or fails by its id.
fn shop() -> Shop {
    Shop::new(|call, request| {
        let id = request.get_ref().id;
        let mut response = match id {
            403 => Err(Status::permission_denied("")),
            500 => Err(Status::internal("")),
            _ => named(request, format!("v{call}")),
        }?;
        response.metadata_mut().insert("cache-groups", format!("all, p{id}").parse().unwrap());
        response
            .metadata_mut()
            .insert("cache-group-invalidation", format!("p{id}").parse().unwrap());
        Ok(response)
    })
}

fn product(id: u32) -> Product {
    Product { id, name: String::new() }
}

#[tokio::test]
async fn a_write_invalidates_the_tags_that_its_response_names_on_a_server_or_a_client() {
    for is_on_client in [false, true] {
        let (shop, guard) = (shop(), guard().build());
        let channel = match is_on_client {
            true => BoxCloneService::new(MapResponse::new(
                guard.layer(shop.serve(shop.service()).await),
                |it: http::Response<GuardBody<Body>>| it.map(Body::new),
            )),
            false => shop.serve(guard.layer(shop.service())).await.boxed_clone(),
        };
        let (mut client, mut names) = (CatalogClient::new(channel), Vec::new());
        for _ in 0..2 {
            for id in [1, 2] {
                names.push(outcome(client.get_product(catalog::ProductId { id }).await));
            }
            client.rename(product(1)).await.unwrap();
        }
        assert_eq!(names, ["v1", "v2", "v4", "v2"]);
    }
}

#[tokio::test]
async fn a_named_write_invalidates_unless_it_is_refused() {
    let (shop, guard) = (shop(), guard().invalidates("shop.catalog.rename", "all").build());
    let mut client = shop.behind(&guard).await;
    for (id, entries) in [(7, 0), (403, 1), (500, 0)] {
        get(&client, 1).await;
        _ = client.rename(product(id)).await;
        assert_eq!(guard.stats().entries, entries, "{id}");
    }
    get(&client, 1).await;
    shop.close();
    let write = tokio::spawn(async move { client.rename(product(7)).await });
    shop.await_arrivals(1).await;
    write.abort();
    let emptied = async {
        while guard.stats().entries > 0 {
            tokio::task::yield_now().await;
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(10), emptied)
        .await
        .expect("its caller has left, and it may have written");
}

#[test]
fn a_write_must_be_a_method_that_is_not_guarded() {
    let problem = |method: &str| {
        let builder = guard().invalidates(method, "all").check_against(catalog::DESCRIPTORS);
        builder.try_build().err().map(|it| it.to_string()).unwrap_or_default()
    };
    assert!(
        problem(GET_PRODUCT).contains("is guarded")
            && problem("rename").contains("not a method name")
    );
    assert!(
        problem("/shop.Catalog/Renam").contains("not in the descriptors")
            && problem(RENAME).is_empty()
    );
}

#[tokio::test]
async fn grpc_web_is_guarded_inside_its_layer() {
    let shop = Shop::versions();
    let service = tonic_web::GrpcWebLayer::new().layer(guard().build().layer(shop.service()));
    let mut answers = Vec::new();
    for visitor in 0..3 {
        let request = http::Request::post(GET_PRODUCT)
            .header("host", "shop")
            .header("content-type", "application/grpc-web+proto")
            .header("x-grpc-web", "1")
            .header("origin", "https://shop")
            .header("referer", format!("https://shop/{visitor}"))
            .header("cookie", format!("_ga={visitor}"))
            .body(http_body_util::Full::new(bytes::Bytes::from_static(&[0, 0, 0, 0, 2, 8, 1])));
        let response = service.clone().oneshot(request.unwrap()).await.unwrap();
        answers.push(response.into_body().collect().await.unwrap().to_bytes());
    }
    assert!(
        answers.iter().all(|it| *it == answers[0] && it.ends_with(b"grpc-status:0\r\n")),
        "{answers:?}"
    );
    assert_eq!(shop.calls(), 1);
}
