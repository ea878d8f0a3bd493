//! The requests and the response that every HTTP contender handles.

use std::convert::Infallible;
use std::hint::black_box;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use http::header::*;
use http::{Request, Response, StatusCode, Uri};
use http_body::Body;
use http_body_util::{BodyExt, Full};
use tower::{Service, ServiceExt};

use crate::harness::count_origin_call;

static PAGE: [u8; 4 << 20] = [0; 4 << 20];
const TAG: HeaderValue = HeaderValue::from_static("\"v1\"");

/// A browser's request, as a proxy in front passes it on.
const BROWSER: &str = "host: shop.example.com
connection: keep-alive
cache-control: max-age=0
sec-ch-ua: \"Chromium\";v=\"156\", \"Not.A/Brand\";v=\"24\"
sec-ch-ua-mobile: ?0
sec-ch-ua-platform: \"Linux\"
upgrade-insecure-requests: 1
user-agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/156.0.0.0 Safari/537.36
accept: text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,image/apng,*/*;q=0.8
sec-fetch-site: same-origin
sec-fetch-mode: navigate
sec-fetch-user: ?1
sec-fetch-dest: document
referer: https://shop.example.com/
accept-encoding: gzip, deflate, br, zstd
accept-language: en-GB,en-US;q=0.9,en;q=0.8
priority: u=0, i
x-forwarded-for: 203.0.113.7
x-forwarded-proto: https
x-request-id: 5f0c6a1e-8d57-4b0b-9a44-0f3a2f6c1d9e";

#[derive(Clone, Copy)]
pub struct Workload {
    pub keys: Keys,
    pub kind: Kind,
    pub body: usize,
}

#[derive(Clone, Copy)]
pub enum Keys {
    One,
    /// Each of so many once, and then all alike, out of order.
    Uniform(u64),
    /// Each of so many once, and then by Zipf's law.
    Zipf(u64),
    /// Every request has a key of its own.
    Distinct,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Plain,
    ThreeHeaders,
    /// Twenty request headers, and all headers parsed from bytes as off a socket.
    Browser,
    Conditional,
    Vary,
    Stale,
    Bypass,
    /// The origin writes each body into a buffer of its own, as a handler does.
    Rendered,
}

impl Workload {
    /// A GET with five headers, and a response of 1 KiB with four, all static.
    pub const USUAL: Self = Self { keys: Keys::One, kind: Kind::Plain, body: 1024 };

    #[inline]
    pub fn request<B: Default>(self, number: u64) -> Request<B> {
        let mut request = Request::new(B::default());
        *request.uri_mut() = match self.keys.pick(number) {
            Some(key) => format!("/products/{key}").try_into().unwrap(),
            None => Uri::from_static("/products/featured"),
        };
        let headers = request.headers_mut();
        if self.kind == Kind::Browser {
            *headers = parse(BROWSER);
            return request;
        }
        headers.insert(HOST, HeaderValue::from_static("shop.example.com"));
        headers.insert(USER_AGENT, HeaderValue::from_static("Mozilla/5.0 (X11; Linux x86_64)"));
        headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
        if self.kind == Kind::ThreeHeaders {
            return request;
        }
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip, deflate, br"));
        match self.kind {
            Kind::Conditional => headers.insert(IF_NONE_MATCH, TAG),
            Kind::Bypass => {
                headers.insert(COOKIE, HeaderValue::from_static("session=0123456789abcdef"))
            }
            _ => headers.insert(ACCEPT_LANGUAGE, HeaderValue::from_static("en-GB,en;q=0.9")),
        };
        request
    }

    /// Sends a request and reads the whole response.
    #[inline]
    pub async fn send<S, In: Default, Out: Body>(self, service: &mut S, number: u64)
    where
        S: Service<Request<In>, Response = Response<Out>>,
    {
        let Ok(service) = service.ready().await else { panic!("the service is broken") };
        let Ok(response) = service.call(self.request(number)).await else {
            panic!("the call failed")
        };
        let (head, body) = response.into_parts();
        let mut body = pin!(body);
        let mut length = 0;
        while let Some(Ok(frame)) = body.frame().await {
            length += frame.data_ref().map_or(0, Buf::remaining);
        }
        assert!(length == self.body || head.status == StatusCode::NOT_MODIFIED);
        black_box(&head);
    }
}

impl Keys {
    #[inline]
    pub fn pick(self, number: u64) -> Option<u64> {
        // Keys in order would flatter an ordered index, and the processor's prefetching.
        let scattered = number.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let fraction = (scattered >> 11) as f64 / (1u64 << 53) as f64;
        match self {
            Self::One => None,
            Self::Uniform(keys) | Self::Zipf(keys) if number < keys => Some(number),
            Self::Uniform(keys) => Some((keys as f64 * fraction) as u64),
            Self::Zipf(keys) => Some((keys as f64).powf(fraction) as u64 - 1),
            Self::Distinct => Some(scattered % (1 << 40)),
        }
    }
}

/// As hyper does it: the values are slices of one buffer.
fn parse(text: &str) -> HeaderMap {
    let buffer = Bytes::copy_from_slice(text.as_bytes());
    let mut headers = HeaderMap::with_capacity(text.lines().count());
    for line in buffer.split(|&byte| byte == b'\n') {
        let (name, value) = line.split_at(line.iter().position(|&byte| byte == b':').unwrap());
        headers.append(
            HeaderName::from_bytes(name).unwrap(),
            HeaderValue::from_maybe_shared(buffer.slice_ref(&value[2..])).unwrap(),
        );
    }
    headers
}

/// Answers at once, with the cheapest response that there can be.
#[derive(Clone, Copy)]
pub struct Origin(pub Workload);

impl<B> Service<Request<B>> for Origin {
    type Response = Response<Full<Bytes>>;
    type Error = Infallible;
    type Future = Self;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        black_box(&request);
        *self
    }
}

/// The work waits for the first poll, as a handler's does: some peers call on a hit and never poll.
impl Future for Origin {
    type Output = Result<Response<Full<Bytes>>, Infallible>;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Self::Output> {
        count_origin_call();
        let page = &PAGE[..self.0.body];
        let is_rendered = self.0.kind == Kind::Rendered;
        let mut response = Response::new(Full::new(if is_rendered {
            page.to_vec().into()
        } else {
            Bytes::from_static(page)
        }));
        let headers = response.headers_mut();
        if self.0.kind == Kind::Browser {
            *headers = parse(
                "content-type: text/html\ncache-control: public, max-age=3600\netag: \"v1\"\ncontent-language: en",
            );
            return Poll::Ready(Ok(response));
        }
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        match self.0.kind {
            Kind::Stale => headers.insert(
                CACHE_CONTROL,
                HeaderValue::from_static("max-age=0, stale-while-revalidate=3600"),
            ),
            _ => headers.insert(CACHE_CONTROL, HeaderValue::from_static("public, max-age=3600")),
        };
        headers.insert(ETAG, TAG);
        match self.0.kind {
            Kind::Vary => headers.insert(VARY, HeaderValue::from_static("accept-encoding")),
            _ => headers.insert(CONTENT_LANGUAGE, HeaderValue::from_static("en")),
        };
        Poll::Ready(Ok(response))
    }
}
