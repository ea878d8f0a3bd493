//! The error that all the waiters of a `keyed` call can have.

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use tower::BoxError;

use super::expected::Absent;
use crate::future::Finish;
use crate::observe::Reason;
use crate::origin::Shed;

/// The error of a [`keyed`](crate::StampedeGuardLayer::keyed) service, or of a guarded HTTP client.
///
/// It wraps the inner service's error so that every waiter can have it. That error is its `source`,
/// and is left out of its message, so that a report of the whole chain shows it once.
///
/// ```
/// use tower_stampede::{Error, Shed};
///
/// fn status_of(error: &Error) -> u16 {
///     if error.downcast_ref::<Shed>().is_some() { 503 } else { 500 }
/// }
/// ```
#[derive(Clone)]
pub struct Error(Arc<Kind>);

enum Kind {
    Inner(Cause),
    Shed(Shed),
    Lost,
}

/// The user's error, in the forms that are at hand.
#[derive(Clone, Default)]
struct Cause {
    /// As a service gives it.
    source: Option<Arc<dyn StdError + Send + Sync>>,
    /// As a loader gives it.
    loaded: Option<Arc<dyn Any + Send + Sync>>,
    /// Its `Debug` form, if another node can make it again.
    portable_form: Option<String>,
    is_answer: bool,
}

impl Error {
    pub(crate) fn inner(error: impl Into<BoxError>) -> Self {
        match error.into().downcast::<Self>() {
            // Stacked guards wrap once, so that `downcast_ref` finds the cause.
            Ok(wrapped) => *wrapped,
            Err(error) => Self::of(Cause { source: Some(error.into()), ..Cause::default() }),
        }
    }

    pub(super) fn of_loader(error: impl Any + Send + Sync) -> Self {
        Self::of(Cause { loaded: Some(Arc::new(error)), ..Cause::default() })
    }

    /// An answer that every node can make.
    pub(super) fn portable(error: impl StdError + Send + Sync + 'static) -> Self {
        let (portable_form, error) = (Some(format!("{error:?}")), Arc::new(error));
        Self::of(Cause {
            source: Some(error.clone()),
            loaded: Some(error),
            portable_form,
            is_answer: true,
        })
    }

    /// The same error, as an answer.
    pub(super) fn to_answer(&self) -> Self {
        Self::of(Cause { is_answer: true, ..self.users_error().cloned().unwrap_or_default() })
    }

    pub(crate) fn shed(shed: Shed) -> Self {
        Self(Arc::new(Kind::Shed(shed)))
    }

    pub(crate) fn lost() -> Self {
        Self(Arc::new(Kind::Lost))
    }

    #[cfg(feature = "tier")]
    pub(crate) fn on_another_node() -> Self {
        Self::inner("the shared call failed on another node")
    }

    /// The cause, if it is an `E`: the inner service's error, or [`Shed`].
    pub fn downcast_ref<E: StdError + 'static>(&self) -> Option<&E> {
        self.source()?.downcast_ref()
    }

    /// Whether the call that this request waited for panicked, was given up as hung, or was dropped
    /// with its runtime.
    pub fn is_lost(&self) -> bool {
        matches!(*self.0, Kind::Lost)
    }

    /// The service's or the loader's error, if it is an `E`.
    pub(super) fn cause<E: StdError + 'static>(&self) -> Option<&E> {
        self.downcast_ref().or_else(|| self.users_error()?.loaded.as_ref()?.downcast_ref())
    }

    pub(super) fn loaded<E: Send + Sync + 'static>(&self) -> Option<Arc<E>> {
        self.users_error()?.loaded.clone()?.downcast().ok()
    }

    pub(super) fn portable_form(&self) -> Option<&String> {
        self.users_error()?.portable_form.as_ref()
    }

    pub(super) fn is_answer(&self) -> bool {
        self.users_error().is_some_and(|cause| cause.is_answer)
    }

    pub(super) fn is_absence(&self) -> bool {
        self.downcast_ref::<Absent>().is_some()
    }

    fn of(cause: Cause) -> Self {
        Self(Arc::new(Kind::Inner(cause)))
    }

    fn users_error(&self) -> Option<&Cause> {
        if let Kind::Inner(cause) = &*self.0 { Some(cause) } else { None }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.source() {
            Some(source) => f.debug_tuple("Error").field(&source).finish(),
            None => f.debug_tuple("Error").field(&format_args!("{self}")).finish(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match &*self.0 {
            Kind::Inner(_) => "the guarded service failed",
            Kind::Shed(_) => "the request was shed",
            Kind::Lost => "the shared call panicked or was dropped",
        })
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match &*self.0 {
            Kind::Inner(cause) => Some(cause.source.as_deref()?),
            Kind::Shed(shed) => Some(shed),
            Kind::Lost => None,
        }
    }
}

/// How an inner service's error becomes an [`Error`].
///
/// The layer captures this, so that the service needs no `Into<BoxError>` bound. With one, rustc
/// cannot prove a block `Send` that calls a service whose error is itself a `BoxError`.
#[derive(Clone, Copy, Debug)]
pub struct ErrorConversion(fn(&mut dyn Any) -> Option<Error>);

impl ErrorConversion {
    pub(super) fn of<E: Into<BoxError> + 'static>() -> Self {
        Self(|error| error.downcast_mut::<Option<E>>()?.take().map(Error::inner))
    }

    #[inline]
    pub(super) fn typed<E: 'static>(self) -> WrapError<E> {
        // The conversion fails only if `E` is not the type that it was made for.
        let apply =
            |conversion: Self, error| conversion.0(&mut Some(error)).unwrap_or_else(Error::lost);
        WrapError { conversion: self, apply }
    }
}

/// Turns the error `E` of a `keyed` call that bypasses the guard into an [`Error`].
#[derive(Debug)]
pub struct WrapError<E> {
    conversion: ErrorConversion,
    apply: fn(ErrorConversion, E) -> Error,
}

impl<E> WrapError<E> {
    pub(super) fn apply(&self, error: E) -> Error {
        (self.apply)(self.conversion, error)
    }
}

impl<V, E> Finish<Result<V, E>> for WrapError<E> {
    type Output = Result<V, Error>;

    fn finish(&mut self, result: Result<V, E>) -> Self::Output {
        result.map_err(|error| self.apply(error))
    }

    fn shed(&mut self, shed: Shed) -> Self::Output {
        Err(Error::shed(shed))
    }

    fn reason(&self) -> Option<Reason> {
        Some(Reason::Skipped)
    }
}
