//! Requests and responses with any heads. An input is up to four messages with `|` between them:
//! two requests, then the origin's first response and its later ones.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_stampede::StampedeGuardLayer;

const TTL: Duration = Duration::from_secs(60);

/// A first line, header lines, an empty line and a body.
#[derive(Clone, Default)]
struct Message {
    start: String,
    headers: HeaderMap,
    body: Bytes,
}

fn messages(text: &[u8]) -> [Message; 4] {
    let mut parts = text.split(|&byte| byte == b'|');
    std::array::from_fn(|_| {
        let mut lines = parts.next().unwrap_or_default().split(|&byte| byte == b'\n');
        let start = String::from_utf8_lossy(lines.next().unwrap_or_default()).into();
        let header = |line: &[u8]| {
            let (name, value) = line.split_at(line.iter().position(|&byte| byte == b':')?);
            Some((HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(&value[1..]).ok()?))
        };
        let headers =
            lines.by_ref().take_while(|line| !line.is_empty()).filter_map(header).collect();
        Message { start, headers, body: lines.collect::<Vec<_>>().join(&b'\n').into() }
    })
}

impl Message {
    fn request(&self) -> Request<Full<Bytes>> {
        let (method, target) = self.start.split_once(' ').unwrap_or(("GET", "/"));
        let mut request = Request::new(Full::new(self.body.clone()));
        *request.method_mut() = method.parse().unwrap_or_default();
        *request.uri_mut() = target.parse().unwrap_or_default();
        *request.headers_mut() = self.headers.clone();
        request
    }

    fn response(&self, call: usize) -> Response<Full<Bytes>> {
        let mut response = Response::new(Full::new(self.body.clone()));
        *response.status_mut() = self.start.parse().unwrap_or(StatusCode::OK);
        *response.headers_mut() = self.headers.clone();
        response.headers_mut().insert("call", call.into());
        response
    }

    /// Judged apart from the crate's parsers, so only where that is beyond doubt.
    fn is_plainly_private(&self) -> bool {
        let says_private = |line: &HeaderValue| {
            let mut directives = line.as_bytes().split(|&byte| byte == b',');
            !line.as_bytes().contains(&b'"')
                && directives.any(|it| it.trim_ascii().eq_ignore_ascii_case(b"private"))
        };
        self.headers.contains_key("set-cookie")
            || (self.headers.get_all("cache-control").iter().any(says_private)
                && !self.headers.contains_key("cdn-cache-control"))
    }

    fn identity(&self) -> [Vec<&HeaderValue>; 2] {
        ["authorization", "x-api-key"].map(|name| self.headers.get_all(name).iter().collect())
    }
}

/// Answers with `responses`, each marked with the number of its call.
fn origin<B>(
    responses: [Message; 2],
) -> impl Service<Request<B>, Response = Response<Full<Bytes>>, Error = Infallible, Future: Send> + Clone
{
    let calls = Arc::new(AtomicUsize::new(0));
    service_fn(move |_| {
        let call = calls.fetch_add(1, Relaxed);
        std::future::ready(Ok(responses[call.min(1)].response(call)))
    })
}

pub async fn http(switches: u8, text: &[u8]) {
    let [a, b, first, later] = messages(text);
    let mut builder = StampedeGuardLayer::http()
        .ttl(TTL)
        .key_on_cookie("lang")
        .ignore_cookie("_ga*")
        .ignore_query_param("utm_*")
        .skip_paths(["/admin/{id}"])
        .targeted_field("cdn-cache-control");
    let trusts_vary = switches & 1 != 0;
    if trusts_vary {
        builder = builder.trust_vary().obey_reloads();
    }
    let guard = builder.key_on_body().post_reads("/search", |_| true).build();
    let must_not_share =
        first.is_plainly_private() || (!trusts_vary && a.identity() != b.identity());
    check(guard.layer(origin([first, later])), a, b, must_not_share).await;
}

pub async fn grpc(text: &[u8]) {
    let [a, b, first, later] = messages(text);
    let guard = StampedeGuardLayer::grpc(["/shop.Catalog/GetProduct"]).ttl(TTL).build();
    let must_not_share = first.is_plainly_private()
        && !first.headers.contains_key("cdn-cache-control")
        || a.identity() != b.identity()
        || a.body != b.body;
    check(guard.layer(origin([first, later])), a, b, must_not_share).await;
}

/// Sends `a`, then `b` at once, when stale, and when expired.
async fn check<S, B: BodyExt>(service: S, a: Message, b: Message, must_not_share: bool)
where
    S: Service<Request<Full<Bytes>>, Response = Response<B>, Error = Infallible> + Clone,
{
    let send = async |message: &Message| {
        let (head, body) = service.clone().oneshot(message.request()).await.unwrap().into_parts();
        _ = body.collect().await;
        head.headers.get("call").is_some_and(|call| call == "0")
    };
    let was_first_call = send(&a).await;
    for _ in 0..3 {
        let is_first_call = send(&b).await;
        assert!(!(was_first_call && is_first_call && must_not_share), "a response leaked");
        tokio::time::sleep(TTL * 3 / 2).await;
    }
}
