//! Sends the shared call.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::{Extensions, HeaderMap, Request, Response, StatusCode, Uri};
use http_body::Body;
use tower::{BoxError, ServiceExt};
use tower_service::Service;

use super::arrival::Arrival;
use super::dialect::Dialect;
use super::request::Admitted;
use super::response::{add_validators, freshen, make_plain};
use super::{GuardBody, Http};
use crate::engine::{Call, Fill, Lifetimes, Protocol, Verdict};

/// What is remembered of a request once it has been sent.
pub(super) struct Asked {
    pub key: Arc<[u8]>,
    pub admitted: Admitted,
    pub may_store: bool,
    pub headers: HeaderMap,
    pub uri: Uri,
    pub engine: usize,
    /// Those of a layer over the same store that the call passed on its way in.
    pub inner_lifetimes: OnceLock<Lifetimes>,
}

/// A request extension that marks the shared call of an engine.
#[derive(Clone)]
pub(crate) struct Filling(Arc<Asked>);

impl Filling {
    /// Whether the request has been through `engine` already. If so, `lifetimes` will apply.
    #[inline]
    pub fn lets_through(request: &Extensions, engine: usize, lifetimes: &Lifetimes) -> bool {
        let filling = request.get::<Self>().filter(|filling| filling.0.engine == engine);
        filling.inspect(|filling| _ = filling.0.inner_lifetimes.set(*lifetimes)).is_some()
    }
}

pub(super) struct Outbound<S, In> {
    pub inner: S,
    pub request: Request<In>,
    pub asked: Arc<Asked>,
}

impl<D: Dialect, S, In, Out> Fill<Http<D>> for Outbound<S, In>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Send, Future: Send> + Send + 'static,
    In: Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Own = Result<Response<GuardBody<Out>>, S::Error>;

    async fn run(self, call: &mut Call<Http<D>, Self::Own>) {
        let Self { inner, mut request, asked } = self;
        if !call.is_probe() {
            make_plain(&mut request, asked.admitted);
            D::make_shared(request.headers_mut());
        }
        // On a POST, a validator would be a precondition.
        let previous =
            call.revalidatable().filter(|_| request.method().is_safe() && !call.is_probe());
        let validated = previous.filter(|entry| entry.value.has_validator()).cloned();
        if let Some(entry) = &validated {
            add_validators(request.headers_mut(), &entry.value);
        }
        request.extensions_mut().insert(Filling(asked.clone()));

        let response = match inner.oneshot(request).await {
            Ok(response) => response,
            Err(error) => {
                call.settle(Verdict::Failed(Http::<D>::lost()));
                return call.reply(Err(error), true);
            }
        };
        call.lifetimes = *asked.inner_lifetimes.get().unwrap_or(&call.lifetimes);
        let (response, may_keep) = match validated {
            Some(entry) if response.status() == StatusCode::NOT_MODIFIED => {
                freshen(&entry.value, response.into_parts().0)
            }
            _ => (response.map(GuardBody::inner), true),
        };
        Arrival::new(call, &asked, may_keep && asked.may_store, response).receive().await;
    }
}
