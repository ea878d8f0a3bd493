//! The guard around a `reqwest::Client`, as the last of reqwest-middleware's middleware.
//!
//! That crate's `Next` is borrowed from the caller, and a shared call must outlive its caller. So the
//! guard sends through a client of its own.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use http::header::{IF_MODIFIED_SINCE, IF_NONE_MATCH};
use http::{Extensions, HeaderName, HeaderValue, StatusCode};
use http_body::{Frame, SizeHint};
use reqwest::{Body, Client, Request, Response, ResponseBuilderExt, Url};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Error, Middleware, Next};
use tokio::time::{Sleep, sleep};
use tower::{BoxError, ServiceExt, service_fn};
use tower_layer::Layer;

use super::HttpClient;
use crate::http::nesting::SharedCall;
use crate::http::retry::ReadsNoTaskLocals;
use crate::{GuardBody, Share, StampedeGuard, StampedeGuardLayer};

/// Carries the URL that redirects led to, since extensions are not stored.
const FINAL_URL: HeaderName = HeaderName::from_static("stampede-final-url");
const VALIDATORS: [HeaderName; 2] = [IF_NONE_MATCH, IF_MODIFIED_SINCE];

impl StampedeGuardLayer<HttpClient> {
    /// Guards `client`. The result has the methods of a `reqwest::Client`; make it once, and clone it.
    ///
    /// An error is a `reqwest_middleware::Error::Middleware` that holds an [`Error`](crate::Error), since
    /// waiters share it. Its `downcast_ref` reaches reqwest's own.
    ///
    /// The guard sends each request itself, so middleware that is added after it never runs. Put other
    /// middleware before it: `ClientBuilder::new(client.clone()).with(other).with(guard.layer(client))`.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_stampede::StampedeGuardLayer;
    /// # async fn rates() -> Result<String, Box<dyn std::error::Error>> {
    /// let api = StampedeGuardLayer::http_client().ttl(Duration::from_secs(60)).build().reqwest(reqwest::Client::new());
    /// let rates = api.get("https://api.example.com/rates").send().await?.text().await?;
    /// # Ok(rates) }
    /// ```
    pub fn reqwest(&self, client: Client) -> ClientWithMiddleware {
        ClientBuilder::new(client.clone()).with(self.layer(client)).build()
    }
}

#[async_trait::async_trait]
impl Middleware for StampedeGuard<Client, HttpClient> {
    async fn handle(
        &self,
        mut request: Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let client = self.inner.clone();
        let inner = service_fn(move |request| send(client.clone(), request));
        let (mut url, patience) = (request.url().clone(), request.timeout().copied());
        url.set_fragment(None);
        // One caller's short time-out must not fail the others, so it is kept here and not in the call.
        if request.method().is_safe() {
            *request.timeout_mut() =
                patience.map(|it| it.max(self.guard.engine.settings.fill_timeout));
        }
        let mut deadline =
            patience.filter(|_| request.method().is_safe()).map(|it| Box::pin(sleep(it)));
        let mut request = http::Request::try_from(request)?;
        request.extensions_mut().insert(ReadsNoTaskLocals);
        let guarded = StampedeGuard { inner, guard: self.guard.clone(), wrapped: self.wrapped };
        let (mut head, body) = tokio::select! {
            biased;
            response = guarded.oneshot(request) => response.map_err(described)?.into_parts(),
            Some(()) = OptionFuture::from(deadline.as_mut()) => return Err(Error::middleware(timed_out())),
        };
        if let Some(redirected) = head.headers.remove(FINAL_URL) {
            url = redirected.to_str().ok().and_then(|it| it.parse().ok()).unwrap_or(url);
        }
        let located =
            http::Response::builder().url(url).body(()).expect("it has only an extension");
        head.extensions.extend(located.into_parts().0.extensions);
        Ok(http::Response::from_parts(head, Body::wrap(TimedBody { body, deadline })).into())
    }
}

/// Shows the cause's message, which has the URL, as reqwest's own error would.
fn described(error: crate::Error) -> Error {
    let cause = std::error::Error::source(&error).map(ToString::to_string);
    match (Error::middleware(error), cause) {
        (Error::Middleware(error), Some(cause)) => Error::Middleware(error.context(cause)),
        (error, _) => error,
    }
}

fn timed_out() -> io::Error {
    io::ErrorKind::TimedOut.into()
}

/// A body that must end within its request's time-out.
struct TimedBody {
    body: GuardBody<Body>,
    deadline: Option<Pin<Box<Sleep>>>,
}

impl http_body::Body for TimedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.deadline.as_mut().is_some_and(|it| it.as_mut().poll(cx).is_ready()) {
            return Poll::Ready(Some(Err(timed_out().into())));
        }
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

async fn send(
    client: Client,
    request: http::Request<Body>,
) -> reqwest::Result<http::Response<Body>> {
    let is_shared = request.extensions().get::<SharedCall>().is_some();
    let mut request = Request::try_from(request)?;
    request.body_mut().take_if(|body| body.as_bytes() == Some(b""));
    let asked: Url = request.url().clone();
    let again = (is_shared && VALIDATORS.iter().any(|name| request.headers().contains_key(name)))
        .then(|| request.try_clone());
    let mut response = client.execute(request).await?;
    // A redirect may have taken the guard's validators to another resource than the stored one.
    if let Some(Some(mut again)) = again
        && response.status() == StatusCode::NOT_MODIFIED
        && *response.url() != asked
    {
        VALIDATORS.iter().for_each(|name| _ = again.headers_mut().remove(name));
        response = client.execute(again).await?;
    }
    let redirected =
        (*response.url() != asked).then(|| HeaderValue::try_from(response.url().as_str()));
    let mut response = http::Response::from(response);
    response.headers_mut().remove(FINAL_URL);
    if let Some(Ok(url)) = redirected {
        response.headers_mut().insert(FINAL_URL, url);
        // The redirect is unseen, and may point elsewhere next time.
        response.extensions_mut().insert(Share::For(Duration::ZERO));
    }
    Ok(response)
}
