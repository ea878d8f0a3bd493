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

static PAGE: [u8; 1024] = [b'x'; 1024];
const TAG: HeaderValue = HeaderValue::from_static("\"v1\"");

#[derive(Clone, Copy, PartialEq)]
pub enum Workload {
    OneKey,
    Keys(u64),
    /// Every request has a key of its own.
    Misses,
    Conditional,
    Vary,
    Bypass,
}

impl Workload {
    /// A GET with five headers.
    #[inline]
    pub fn request<B: Default>(self, number: u64) -> Request<B> {
        let mut request = Request::new(B::default());
        *request.uri_mut() = match self {
            // The multiplier is prime, so this visits every key, out of order.
            Self::Keys(keys) => format!("/products/{}", number * 7919 % keys).try_into().unwrap(),
            Self::Misses => format!("/products/{number}").try_into().unwrap(),
            _ => Uri::from_static("/products/featured"),
        };
        let headers = request.headers_mut();
        headers.insert(HOST, HeaderValue::from_static("shop.example.com"));
        headers.insert(USER_AGENT, HeaderValue::from_static("Mozilla/5.0 (X11; Linux x86_64)"));
        headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip, deflate, br"));
        match self {
            Self::Conditional => headers.insert(IF_NONE_MATCH, TAG),
            Self::Bypass => {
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
        assert!(length == PAGE.len() || head.status == StatusCode::NOT_MODIFIED);
        black_box(&head);
    }
}

/// Answers at once with 1 KiB and four headers, all static: the cheapest response there can be.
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
        let mut response = Response::new(Full::new(Bytes::from_static(&PAGE)));
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("public, max-age=3600"));
        headers.insert(ETAG, TAG);
        match self.0 {
            Workload::Vary => headers.insert(VARY, HeaderValue::from_static("accept-encoding")),
            _ => headers.insert(CONTENT_LANGUAGE, HeaderValue::from_static("en")),
        };
        Poll::Ready(Ok(response))
    }
}
