//! One caller's answer never reaches another.

use catalog::ProductId;
use catalog::catalog_client::CatalogClient;
use futures_util::future::join_all;
use tonic::service::InterceptorLayer;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig};
use tonic::{Request, Status};
use tower::Layer;

use crate::shop::*;

const USERS: [&str; 4] = ["ann", "bob", "cat", "ann"];

/// Answers with the metadata `name`, and refuses calls that have none.
fn echo(name: &'static str) -> Shop {
    Shop::new(move |_, request| {
        let value = request.metadata().get(name).ok_or(Status::unauthenticated("who?"))?;
        named(request, value.to_str().unwrap().into())
    })
}

async fn assert_each_their_own(client: &Client) {
    for _round in 0..3 {
        let calls = USERS.map(|user| start(client, with_metadata("authorization", user)));
        assert_eq!(outcomes(calls.into()).await, USERS);
    }
}

#[tokio::test]
async fn a_user_that_an_interceptor_puts_in_an_extension_gets_their_own_answer() {
    #[derive(Clone)]
    struct User(String);

    let identify = |mut request: Request<()>| {
        let token = request.metadata_mut().remove("authorization").unwrap();
        request.extensions_mut().insert(User(token.to_str().unwrap().into()));
        Ok(request)
    };
    let shop = Shop::new(|_, request| {
        named(
            request,
            request.extensions().get::<User>().ok_or(Status::internal("no user"))?.0.clone(),
        )
    });
    let keyed = guard().add_to_key(|it| it.extensions.get::<User>().map(|user| user.0.clone()));
    for guard in [guard(), guard().public(), guard().hide_extension::<User>(), keyed] {
        let server = Server::builder()
            .layer(InterceptorLayer::new(identify))
            .layer(guard.build())
            .add_service(shop.service());
        assert_each_their_own(&CatalogClient::new(
            listen(|it| server.serve_with_incoming(it)).await,
        ))
        .await;
    }
}

#[tokio::test]
async fn a_private_method_under_public_still_works() {
    assert_each_their_own(&echo("authorization").behind(&guard().public().build()).await).await;
}

#[tokio::test]
async fn under_public_all_callers_share_one_call() {
    let shop = Shop::new(|_, request| {
        named(request, request.metadata().contains_key("authorization").to_string())
    });
    let client = shop.behind(&guard().public().build()).await;
    let calls = USERS.map(|user| start(&client, with_metadata("authorization", user)));
    assert_eq!((outcomes(calls.into()).await, shop.calls()), (vec!["false".to_owned(); 4], 1));
}

#[tokio::test]
async fn a_clients_interceptor_inside_the_guard_may_take_the_user_from_a_task_local() {
    tokio::task_local!(static USER: &'static str);
    let sign_if_known = |mut request: Request<()>| {
        _ = USER
            .try_with(|user| request.metadata_mut().insert("authorization", user.parse().unwrap()));
        Ok(request)
    };
    let sign_or_panic = |mut request: Request<()>| {
        request.metadata_mut().insert("authorization", USER.get().parse().unwrap());
        Ok(request)
    };
    let sign_or_refuse = |mut request: Request<()>| {
        let user = USER.try_with(|user| *user).map_err(|_| Status::unauthenticated("no user"))?;
        request.metadata_mut().insert("authorization", user.parse().unwrap());
        Ok(request)
    };
    let interceptors: [fn(_) -> _; 3] = [sign_if_known, sign_or_panic, sign_or_refuse];
    for interceptor in interceptors {
        let shop = echo("authorization");
        let channel = InterceptedService::new(shop.serve(shop.service()).await, interceptor);
        let client = CatalogClient::new(guard().build().layer(channel));
        let ask = |user| {
            USER.scope(user, async {
                outcome(client.clone().get_product(ProductId { id: 1 }).await)
            })
        };
        for _round in 0..3 {
            assert_eq!(join_all(USERS.map(ask)).await, USERS);
        }
    }
}

fn incoming() -> (TcpIncoming, u16) {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
    let port = incoming.local_addr().unwrap().port();
    (incoming, port)
}

/// Only Linux gives the loopback interface more than one address by itself.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_method_for_one_peer_stays_its_own() {
    for guard in [guard(), guard().public()] {
        let shop = Shop::new(|_, request| match request.remote_addr().unwrap().ip().to_string() {
            peer if peer == "127.0.0.1" => named(request, "secret".into()),
            _ => Err(Status::permission_denied("outsider")),
        });
        let (incoming, port) = incoming();
        tokio::spawn(
            Server::builder()
                .layer(guard.build())
                .add_service(shop.service())
                .serve_with_incoming(incoming),
        );
        for peer in [1, 2, 1, 3, 2, 1] {
            let endpoint = Endpoint::new(format!("http://127.0.0.1:{port}")).unwrap();
            let channel =
                endpoint.local_address(Some([127, 0, 0, peer].into())).connect().await.unwrap();
            let expected = if peer == 1 { "secret" } else { "PermissionDenied" };
            assert_eq!(get(&CatalogClient::new(channel), 1).await, expected);
        }
    }
}

#[tokio::test]
async fn a_client_certificate_is_keyed() {
    let [server, ann, bob] = ["localhost", "ann", "bob"].map(|name| {
        let made = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
        (made.cert.pem(), Identity::from_pem(made.cert.pem(), made.signing_key.serialize_pem()))
    });
    for guard in [guard(), guard().public()] {
        let shop = Shop::new(|call, request| {
            assert!(request.peer_certs().is_some());
            named(request, format!("v{call}"))
        });
        let clients = Certificate::from_pem([&*ann.0, &*bob.0].concat());
        let tls = ServerTlsConfig::new().identity(server.1.clone()).client_ca_root(clients);
        let (incoming, port) = incoming();
        let mut builder = Server::builder().tls_config(tls).unwrap().layer(guard.build());
        tokio::spawn(builder.add_service(shop.service()).serve_with_incoming(incoming));
        for (user, expected) in [(&ann, "v1"), (&bob, "v2"), (&ann, "v1"), (&bob, "v2")] {
            let tls = ClientTlsConfig::new()
                .ca_certificate(Certificate::from_pem(&server.0))
                .domain_name("localhost")
                .identity(user.1.clone());
            let endpoint = Endpoint::new(format!("https://127.0.0.1:{port}"))
                .unwrap()
                .tls_config(tls)
                .unwrap();
            assert_eq!(
                get(&CatalogClient::new(endpoint.connect().await.unwrap()), 1).await,
                expected
            );
        }
    }
}

#[tokio::test]
async fn an_outer_guard_never_shares_what_an_inner_one_keys_on() {
    let shop = echo("authorization");
    let inner = guard().key_on_header("authorization").build().layer(shop.service());
    let outer = guard().ignore_header("authorization").build().layer(inner);
    assert_each_their_own(&CatalogClient::new(shop.serve(outer).await)).await;
    assert_eq!(shop.calls(), 3);
}

#[tokio::test]
async fn each_listener_has_its_own_answers() {
    let shop =
        Shop::new(|_, request| named(request, request.local_addr().unwrap().port().to_string()));
    for guard in [guard().build(), guard().public().build()] {
        for _ in 0..3 {
            let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
            let address = incoming.local_addr().unwrap();
            let server = Server::builder().layer(guard.clone()).add_service(shop.service());
            tokio::spawn(server.serve_with_incoming(incoming));
            let endpoint = Endpoint::try_from(format!("http://{address}")).unwrap();
            let client =
                CatalogClient::new(endpoint.origin("http://shop".parse().unwrap()).connect_lazy());
            assert_eq!(get(&client, 1).await, address.port().to_string());
        }
    }
}
