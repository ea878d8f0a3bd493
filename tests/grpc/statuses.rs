//! What each status means, wherever it stands in the response.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytes::Bytes;
use catalog::catalog_client::CatalogClient;
use catalog::{Product, ProductId};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, Full, StreamBody};
use prost::Message;
use tokio::time::sleep;
use tonic::body::Body;
use tonic::{Code, Status};
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceExt, service_fn};

use crate::shop::*;

const WORK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
enum Ending {
    Trailers(Code),
    TrailersOnly(Code),
    Nothing,
    Broken,
}

type Raw = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Infallible>;

fn framed(message: impl Message) -> Bytes {
    [&[0][..], &(message.encoded_len() as u32).to_be_bytes(), &message.encode_to_vec()]
        .concat()
        .into()
}

/// A server that is not tonic, whose response to call `n` ends as `script(n)` says.
fn raw_server(
    script: impl Fn(usize) -> Ending + Clone + Send + Sync + 'static,
) -> (Raw, Arc<AtomicUsize>) {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    let server = service_fn(move |_| {
        let call = counter.fetch_add(1, SeqCst) + 1;
        let ending = script(call);
        async move {
            sleep(WORK).await;
            let status = |code| Status::with_details(code, "as scripted", "details".into());
            let last = match ending {
                Ending::TrailersOnly(code) => return Ok(status(code).into_http()),
                Ending::Trailers(code) => {
                    let mut trailers =
                        HeaderMap::from_iter([("x-last".parse().unwrap(), call.into())]);
                    status(code).add_header(&mut trailers).unwrap();
                    Some(Ok(Frame::trailers(trailers)))
                }
                Ending::Broken => Some(Err(Status::internal("cut"))),
                Ending::Nothing => None,
            };
            let message = Ok(Frame::data(framed(Product { id: 1, name: format!("v{call}") })));
            let frames = stream::iter([message].into_iter().chain(last)).then(async |frame| {
                sleep(WORK).await;
                frame
            });
            let response = http::Response::builder()
                .header("content-type", "application/grpc")
                .header("x-first", call);
            Ok(response.body(Body::new(StreamBody::new(frames))).unwrap())
        }
    });
    (Raw::new(server), calls)
}

fn raw_request() -> http::Request<Full<Bytes>> {
    http::Request::post(GET_PRODUCT)
        .header("content-type", "application/grpc+proto")
        .body(Full::new(framed(ProductId { id: 1 })))
        .unwrap()
}

#[tokio::test]
async fn a_client_sees_the_very_status_that_it_would_without_the_guard() {
    let endings = [Code::Internal, Code::NotFound, Code::PermissionDenied]
        .map(|code| [Ending::Trailers(code), Ending::TrailersOnly(code)]);
    let check = async |ending| {
        let (server, _) = raw_server(move |_| ending);
        let ask = async |channel| {
            let result = CatalogClient::new(channel).get_product(ProductId { id: 1 }).await;
            result.map(drop).map_err(|status| {
                (status.code(), status.message().to_owned(), status.details().to_vec())
            })
        };
        let unguarded = ask(Shop::versions().serve(server.clone()).await).await;
        let channel = Shop::versions().serve(guard().build().layer(server)).await;
        assert!(
            join_all((0..5).map(|_| ask(channel.clone())))
                .await
                .iter()
                .all(|got| *got == unguarded),
            "{ending:?}"
        );
        assert_eq!(ask(channel).await, unguarded);
    };
    join_all(endings.concat().into_iter().chain([Ending::Nothing]).map(check)).await;
}

#[tokio::test(start_paused = true)]
async fn each_code_has_its_treatment() {
    use Code::*;
    let failures =
        [Unavailable, Internal, Unknown, DeadlineExceeded, ResourceExhausted, DataLoss, Cancelled];
    for code in (1..=16).map(Code::from) {
        for ending in [Ending::Trailers(code), Ending::TrailersOnly(code)] {
            let (server, calls) = raw_server(move |_| ending);
            let client = CatalogClient::new(guard().build().layer(server));
            let ask = async |_| outcome(client.clone().get_product(ProductId { id: 1 }).await);
            assert_eq!(join_all((0..5).map(ask)).await, vec![format!("{code:?}"); 5]);
            let expected = if code == NotFound {
                1
            } else if failures.contains(&code) {
                2
            } else if matches!(
                (code, ending),
                (Unauthenticated | PermissionDenied, Ending::TrailersOnly(_))
            ) {
                // Each of two shared calls is followed by its leader's own.
                2 + 5
            } else {
                5
            };
            assert_eq!(calls.load(SeqCst), expected, "{ending:?}");

            assert_eq!(
                with_stale_at_hand(ending).await == "v1",
                failures.contains(&code),
                "{ending:?}"
            );
        }
    }
    assert_eq!(
        [with_stale_at_hand(Ending::Nothing).await, with_stale_at_hand(Ending::Broken).await],
        ["v1"; 2]
    );
}

async fn with_stale_at_hand(ending: Ending) -> String {
    let (server, _) =
        raw_server(move |call| if call == 1 { Ending::Trailers(Code::Ok) } else { ending });
    let mut client =
        CatalogClient::new(guard().stale_if_error(Duration::MAX).build().layer(server));
    client.get_product(ProductId { id: 1 }).await.unwrap();
    sleep(Duration::from_secs(10_000)).await;
    outcome(client.get_product(ProductId { id: 1 }).await)
}

#[tokio::test(start_paused = true)]
async fn headers_message_and_trailers_are_replayed_exactly() {
    for ending in [Ending::Trailers(Code::Ok), Ending::TrailersOnly(Code::NotFound)] {
        async fn read(
            response: http::Response<impl http_body::Body<Error: std::fmt::Debug>>,
        ) -> (HeaderMap, bool, Option<HeaderMap>, Bytes) {
            let (mut head, body) = response.into_parts();
            head.headers.retain(|name, _| name != "age" && name != "cache-status");
            let is_end = body.is_end_stream();
            let body = body.collect().await.unwrap();
            (head.headers, is_end, body.trailers().cloned(), body.to_bytes())
        }
        let original = read(
            raw_server(move |_| ending).0.oneshot(raw_request().map(Body::new)).await.unwrap(),
        )
        .await;
        let guarded = guard().build().layer(raw_server(move |_| ending).0);
        let ask = async |_| read(guarded.clone().oneshot(raw_request()).await.unwrap()).await;
        let mut got = join_all((0..2).map(ask)).await;
        got.push(ask(0).await);
        assert_eq!(got, vec![original; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_guards_own_failures_are_grpc_statuses() {
    let guarded = guard().build().layer(raw_server(|_| Ending::Broken).0);
    let responses = join_all((0..3).map(|_| guarded.clone().oneshot(raw_request()))).await;
    let waiter = responses.into_iter().last().unwrap().unwrap();
    assert!(waiter.status() == 200 && waiter.body().is_end_stream());
    assert_eq!(
        [&waiter.headers()["grpc-status"], &waiter.headers()["content-type"]],
        ["14", "application/grpc"]
    );
}

#[tokio::test(start_paused = true)]
async fn each_caller_keeps_its_own_deadline() {
    let hung = service_fn(|_| std::future::pending::<Result<http::Response<Body>, Infallible>>());
    let guarded = guard().build().layer(hung);
    let ask = async |(timeout, millis): (&str, u64)| {
        let mut request = raw_request();
        request.headers_mut().insert("grpc-timeout", timeout.parse().unwrap());
        let began = tokio::time::Instant::now();
        assert_eq!(guarded.clone().oneshot(request).await.unwrap().headers()["grpc-status"], "4");
        assert_eq!(began.elapsed(), Duration::from_millis(millis));
    };
    join_all(
        [
            ("5m", 5),
            ("2S", 2000),
            ("1M", 60_000),
            ("1H", 3_600_000),
            ("7000u", 7),
            ("99000000n", 99),
        ]
        .map(ask),
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn what_is_not_a_well_formed_call_passes_through() {
    let cases = [
        ("application/grpc-web", framed(ProductId { id: 1 })),
        ("application/grpc", Bytes::new()),
        ("application/grpc", Bytes::from_static(b"\0\xff\xff\xff\xffx")),
    ];
    for (media_type, body) in cases {
        let (server, calls) = raw_server(|_| Ending::Trailers(Code::Ok));
        let guarded = guard().build().layer(server);
        for _ in 0..2 {
            let request = http::Request::post(GET_PRODUCT)
                .header("content-type", media_type)
                .header("grpc-timeout", "");
            guarded.clone().oneshot(request.body(Full::new(body.clone())).unwrap()).await.unwrap();
        }
        assert_eq!(calls.load(SeqCst), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_shed_call_is_unavailable_with_a_pushback() {
    let budget = tower_stampede::OriginBudget::builder().max_concurrent(1).max_queue(0).build();
    let client = CatalogClient::new(
        guard().budget(budget).build().layer(raw_server(|_| Ending::Trailers(Code::Ok)).0),
    );
    let ask = async |id| client.clone().get_product(ProductId { id }).await;
    let status = join_all((1..=2).map(ask)).await.pop().unwrap().unwrap_err();
    assert_eq!(
        (status.code(), status.message()),
        (Code::Unavailable, "the origin budget is spent")
    );
    let pushback: u64 =
        status.metadata().get("grpc-retry-pushback-ms").unwrap().to_str().unwrap().parse().unwrap();
    assert!((2500..7500).contains(&pushback));
}

#[tokio::test(start_paused = true)]
async fn resource_exhausted_does_not_open_the_breaker() {
    for (code, expected_calls) in [(Code::ResourceExhausted, 40), (Code::Unavailable, 25)] {
        let (server, calls) = raw_server(move |_| Ending::TrailersOnly(code));
        let mut client =
            CatalogClient::new(guard().circuit_breaker(Default::default()).build().layer(server));
        for id in 0..40 {
            client.get_product(ProductId { id }).await.unwrap_err();
        }
        assert_eq!(calls.load(SeqCst), expected_calls);
    }
}

/// The calls that 2,000 requests a second make in ten seconds, and the last status.
async fn calls_to_refuse(refusal: fn() -> tonic::Status) -> (usize, tonic::Status) {
    let shop = Shop::new(move |_, _| Err(refusal()));
    let mut client = CatalogClient::new(guard().build().layer(shop.service()));
    for _ in 0..10_000 {
        for _ in 0..2 {
            assert_eq!(
                client.get_product(ProductId { id: 1 }).await.unwrap_err().code(),
                refusal().code()
            );
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    (shop.calls(), client.get_product(ProductId { id: 1 }).await.unwrap_err())
}

#[tokio::test(start_paused = true)]
async fn a_hot_failure_or_not_found_is_remembered() {
    for refusal in [|| tonic::Status::internal(""), || tonic::Status::not_found("")] {
        let (calls, _) = calls_to_refuse(refusal).await;
        assert!((10..=100).contains(&calls), "{calls} calls");
    }
}

#[tokio::test(start_paused = true)]
async fn pushback_is_obeyed_and_callers_are_told_the_time_left() {
    let pushing_back = || {
        let mut status = tonic::Status::resource_exhausted("");
        status.metadata_mut().insert("grpc-retry-pushback-ms", 20_000.into());
        status
    };
    let (calls, status) = calls_to_refuse(pushing_back).await;
    assert_eq!(
        (calls, status.metadata().get("grpc-retry-pushback-ms").unwrap().to_str().unwrap()),
        (1, "10000")
    );
}

#[tokio::test]
async fn stale_stands_in_when_the_server_times_a_call_out() {
    let shop = Shop::versions();
    let server = tonic::transport::Server::builder()
        .timeout(Duration::from_millis(200))
        .add_service(shop.service());
    let guard = guard().ttl(Duration::ZERO).stale_if_error(Duration::MAX).build();
    let mut client =
        CatalogClient::new(guard.layer(listen(|it| server.serve_with_incoming(it)).await));
    assert_eq!(outcome(client.get_product(ProductId { id: 1 }).await), "v1");
    shop.close();
    assert_eq!(outcome(client.get_product(ProductId { id: 2 }).await), "Cancelled");
    assert_eq!(outcome(client.get_product(ProductId { id: 1 }).await), "v1");
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_refused_before_its_first_message_is_tried_with_its_callers_credentials() {
    let server = service_fn(async |request: http::Request<Body>| {
        let token = request.headers().get("authorization").cloned();
        let frames = stream::once(sleep(10 * WORK)).flat_map(move |()| {
            let mut trailers = HeaderMap::new();
            let code = if token.is_some() { Code::Ok } else { Code::Unauthenticated };
            Status::new(code, "").add_header(&mut trailers).unwrap();
            let name = token.as_ref().map(|it| it.to_str().unwrap().to_owned());
            let message = name.map(|name| Frame::data(framed(Product { id: 1, name })));
            stream::iter(
                message.into_iter().chain([Frame::trailers(trailers)]).map(Ok::<_, Status>),
            )
        });
        http::Response::builder()
            .header("content-type", "application/grpc")
            .body(Body::new(StreamBody::new(frames)))
    });
    let client = CatalogClient::new(guard().public().build().layer(server));
    let ask = async |user| {
        outcome(client.clone().get_product(with_metadata("authorization", user)).await)
    };
    for _ in 0..3 {
        assert_eq!(join_all(["ann", "bob", "cat"].map(ask)).await, ["ann", "bob", "cat"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_fails_before_its_first_message_collapses() {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    let server = service_fn(move |_: http::Request<Body>| {
        counter.fetch_add(1, SeqCst);
        let mut trailers = HeaderMap::new();
        Status::internal("down").add_header(&mut trailers).unwrap();
        let frames = stream::once(sleep(WORK))
            .map(move |()| Ok::<_, Status>(Frame::<Bytes>::trailers(trailers.clone())));
        let response = http::Response::builder().header("content-type", "application/grpc");
        std::future::ready(response.body(Body::new(StreamBody::new(frames))))
    });
    let client = CatalogClient::new(guard().build().layer(server));
    let ask = async |_| outcome(client.clone().get_product(ProductId { id: 1 }).await);
    assert_eq!(join_all((0..24).map(ask)).await, ["Internal"; 24]);
    assert!(calls.load(SeqCst) <= 4, "{calls:?}");
}
