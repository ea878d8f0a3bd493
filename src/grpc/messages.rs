//! Calls and responses as HTTP messages, for warming and inserting.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, TE};
use http::{HeaderMap, HeaderValue, Request, Response};
use tonic::Status;
use tonic::body::Body;
use tonic::metadata::GRPC_CONTENT_TYPE;

use super::{Grpc, wire};
use crate::GuardBody;

impl Grpc {
    /// A unary call as a tonic client with no compression sends it, for
    /// [`warm`](crate::StampedeGuardLayer::warm) and its like on a server.
    ///
    /// `url` is such as `http://shop.test:50051/shop.Catalog/GetProduct`, with the host that clients
    /// use, and `message` is encoded.
    pub fn request(
        url: impl AsRef<str>,
        message: impl AsRef<[u8]>,
    ) -> Result<Request<Body>, http::Error> {
        Request::post(url.as_ref().trim())
            .version(http::Version::HTTP_2)
            .header(CONTENT_TYPE, GRPC_CONTENT_TYPE)
            .header(TE, "trailers")
            .body(body(message.as_ref(), None))
    }

    /// A successful response with an encoded `message`, for
    /// [`insert`](crate::StampedeGuardLayer::insert).
    pub fn response(message: impl AsRef<[u8]>) -> Response<Body> {
        let trailers = HeaderMap::from_iter([(Status::GRPC_STATUS, HeaderValue::from_static("0"))]);
        let mut response = Response::new(body(message.as_ref(), Some(Box::new(trailers))));
        response.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
        response
    }
}

fn body(message: &[u8], trailers: Option<Box<HeaderMap>>) -> Body {
    Body::new(GuardBody::<Body>::whole(Bytes::from(wire::frame(message)), trailers))
}
