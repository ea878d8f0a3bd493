//! Shared bodies over real HTTP/1.1 and HTTP/2, where the server and the kernel have buffers of their own.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::middleware::map_request;
use futures_util::future::join_all;
use http::Response;
use http_body_util::BodyExt;
use http_body_util::channel::Channel;
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::sync::{mpsc, watch};
use tower_stampede::{Builder, Http, OriginBudget, StampedeGuardLayer};

use crate::feed::*;
use crate::site::*;

const ZERO: Duration = Duration::ZERO;

struct Server {
    guard: StampedeGuardLayer,
    address: SocketAddr,
    is_http2: bool,
    calls: Counter,
}

impl Server {
    /// `script` gets the number of the call. None is answered before `crowd` requests have arrived.
    async fn start(
        is_http2: bool,
        guard: Builder<Http>,
        crowd: usize,
        script: impl Fn(usize, &Request) -> Response<Body> + Send + Sync + 'static,
    ) -> Self {
        let (guard, calls, script) = (guard.build(), Counter::default(), Arc::new(script));
        let (counter, (arrivals, mut arrived)) = (calls.clone(), watch::channel(0));
        let handler = async move |request: Request| {
            arrived.wait_for(|count| *count >= crowd).await.unwrap();
            script(counter.next(), &request)
        };
        let count = move |request: Request| {
            arrivals.send_modify(|count| *count += 1);
            std::future::ready(request)
        };
        let app = Router::new().fallback(handler).layer(guard.clone()).layer(map_request(count));
        Self { guard, address: serve(app).await, is_http2, calls }
    }

    /// Each request has a connection of its own, as each visitor does.
    async fn open(&self, path: &str, headers: Headers<'_>) -> Response<Incoming> {
        let mut client = Client::builder(TokioExecutor::new());
        let client = client.http2_only(self.is_http2).build_http();
        client.request(request(&format!("http://{}{path}", self.address), headers)).await.unwrap()
    }

    async fn download(&self, path: &str) -> Result<usize, String> {
        drain(self.open(path, &[]).await.into_body(), None).await
    }
}

#[tokio::test]
async fn each_caller_gets_the_first_bytes_before_the_rest_exists_and_all_get_the_ending() {
    for (is_http2, is_broken) in [(false, false), (false, true), (true, false), (true, true)] {
        let (senders, mut opened) = mpsc::unbounded_channel();
        let server = Server::start(is_http2, readme().stream_after(secs(60)), 0, move |_, _| {
            let (mut sender, body) = Channel::<bytes::Bytes, std::io::Error>::new(4);
            sender.try_send(http_body::Frame::data("a".into())).unwrap();
            senders.send(sender).unwrap();
            response(200, &[("trailer", "x-sum")], Body::new(body))
        })
        .await;
        let mut readers = Vec::new();
        for _ in 0..30 {
            let mut response = server.open("/", &[("te", "trailers")]).await;
            assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), "a");
            readers.push(response);
        }
        let mut sender = opened.recv().await.unwrap();
        if is_broken {
            sender.abort(std::io::Error::other("a scripted error"));
        } else {
            sender.send_data("b".into()).await.unwrap();
            sender
                .send_trailers(response(200, &[("x-sum", "7")], ()).headers().clone())
                .await
                .unwrap();
        }
        for got in join_all(readers.into_iter().map(Got::read)).await {
            let ending = (got.body.as_str(), got.trailers.map(|it| text(&it, "x-sum")));
            assert_eq!(ending, if is_broken { ("broken", None) } else { ("b", Some("7".into())) });
        }
        assert_eq!((server.calls.count(), server.guard.stats().entries), (1, (!is_broken).into()));
    }
}

#[tokio::test]
async fn a_crowd_for_a_large_body_makes_one_call() {
    for is_http2 in [false, true] {
        let script = |_, _: &_| response(200, &[], Feeds::default().body(20 * MIB, 64 * KIB, ZERO));
        let server = Server::start(is_http2, readme(), 10, script).await;
        let got = join_all((0..10).map(|_| server.download("/"))).await;
        assert_eq!((got, server.calls.count()), (vec![Ok(20 * MIB); 10], 1));
    }
}

#[tokio::test]
async fn clients_that_stop_reading_hold_little_and_leave_other_keys_cached() {
    for is_http2 in [false, true] {
        let feeds = Feeds::default();
        let of_site = feeds.clone();
        let server = Server::start(is_http2, readme().capacity(16 * MIB), 0, move |_, request| {
            let length =
                if request.uri().path().starts_with("/page") { 300 * KIB } else { 99 * MIB };
            response(200, &[], of_site.body(length, 16 * KIB, ZERO))
        })
        .await;
        for number in 0..60 {
            server.download(&format!("/page{number}")).await.unwrap();
        }
        let paths = Vec::from_iter((0..20).map(|number| format!("/{number}")));
        let _stalled = join_all(paths.iter().map(|path| server.open(path, &[]))).await;
        // The sockets' buffers fill before the guard sees that nobody reads.
        let mut sent = 0;
        while std::mem::replace(&mut sent, feeds.sent()) != sent {
            tokio::time::sleep(WORK).await;
        }
        for _ in 0..5 {
            let got = join_all((0..5).map(|_| server.download("/page"))).await;
            assert_eq!(got, vec![Ok(300 * KIB); 5]);
        }
        assert_eq!(server.calls.count(), 60 + 20 + 1);
        assert!(server.guard.stats().bytes.unwrap() <= 16 * MIB);
    }
}

#[tokio::test]
async fn stale_stands_in_for_a_body_that_hangs() {
    for is_http2 in [false, true] {
        let server = Server::start(is_http2, readme(), 0, |call, _| {
            let body = if call == 1 { "old".into() } else { slow_body(secs(999), "new".into()) };
            response(200, &[("cache-control", "max-age=0, stale-if-error=600")], body)
        })
        .await;
        for _ in 0..3 {
            assert_eq!(Got::read(server.open("/", &[]).await).await.body, "old");
        }
    }
}

#[tokio::test]
async fn the_end_of_a_huge_body_is_asked_for_as_a_range() {
    for is_http2 in [false, true] {
        let feeds = Feeds::default();
        let of_site = feeds.clone();
        let server = Server::start(is_http2, readme(), 0, move |_, request| {
            match request.headers().contains_key("range") {
                true => response(206, &[], "the end"),
                false => response(
                    200,
                    &[("content-length", "1073741824")],
                    of_site.body(1 << 30, KIB, ZERO),
                ),
            }
        })
        .await;
        let got = Got::read(server.open("/", &[("range", "bytes=-7")]).await).await;
        assert_eq!((got.status, got.body.as_str(), feeds.sent()), (206, "the end", 0));
    }
}

#[tokio::test]
async fn exports_keep_to_max_concurrent() {
    for is_http2 in [false, true] {
        let (feeds, budget) = (Feeds::default(), OriginBudget::builder().max_concurrent(2));
        let (of_site, guard) =
            (feeds.clone(), readme().max_body(MIB).budget(budget.max_wait(secs(60)).build()));
        let server = Server::start(is_http2, guard, 10, move |_, _| {
            response(200, &[], of_site.body(2 * MIB, 64 * KIB, WORK / 100))
        })
        .await;
        let paths = Vec::from_iter((0..10).map(|number| format!("/{number}")));
        let got = join_all(paths.iter().map(|path| server.download(path))).await;
        assert_eq!((got, feeds.most_open()), (vec![Ok(2 * MIB); 10], 2));
    }
}

#[tokio::test]
async fn images_collapse_and_unread_ones_stay_near_a_full_stores_capacity() {
    for is_http2 in [false, true] {
        let script = |_, _: &_| response(200, &[], Feeds::default().body(MIB, 16 * KIB, ZERO));
        let server = Server::start(is_http2, readme().capacity(16 * MIB), 0, script).await;
        // The first fourteen fill the store.
        for path in (0..30).map(|number| format!("/{number}")) {
            let got = join_all((0..5).map(|_| server.download(&path))).await;
            assert_eq!(got, vec![Ok(MIB); 5]);
        }
        assert_eq!(server.calls.count(), 30);
        let paths = Vec::from_iter((30..90).map(|number| format!("/{number}")));
        let unread = join_all(paths.iter().map(|path| server.open(path, &[]))).await;
        assert!(server.guard.stats().bytes.unwrap() <= 24 * MIB);
        let got = join_all(unread.into_iter().map(|it| drain(it.into_body(), None))).await;
        assert_eq!(got, vec![Ok(MIB); 60]);
    }
}

#[tokio::test]
async fn a_hit_lacks_the_withheld_cookie_and_keeps_the_date_of_its_arrival() {
    let headers =
        [("cache-control", "public, max-age=60, no-cache=\"set-cookie\""), ("set-cookie", "id=1")];
    for is_http2 in [false, true] {
        let script = move |_, _: &_| response(200, &headers, "page");
        let server = Server::start(is_http2, readme(), 0, script).await;
        let ask = async || Got::read(server.open("/", &[]).await).await;
        let (leader, hit) = (ask().await, ask().await);
        assert_eq!([leader.header("set-cookie"), hit.header("set-cookie")], ["id=1", ""]);
        // The server's own dates follow the wall clock.
        tokio::time::sleep(secs(1)).await;
        assert_eq!((ask().await.header("date"), server.calls.count()), (hit.header("date"), 1));
    }
}
