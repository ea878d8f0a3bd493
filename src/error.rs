//! The crate's errors.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use tower::BoxError;

use crate::Shed;

/// The error of a [`keyed`](crate::StampedeGuardLayer::keyed) service.
///
/// It wraps the inner service's error so that every waiter can have it.
#[derive(Clone, Debug)]
pub struct Error(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Inner(Arc<dyn StdError + Send + Sync>),
    Shed(Shed),
    Lost,
}

impl Error {
    pub(crate) fn inner(error: impl Into<BoxError>) -> Self {
        match error.into().downcast::<Self>() {
            // Stacked guards wrap once, so that `downcast_ref` finds the cause.
            Ok(wrapped) => *wrapped,
            Err(error) => Self(Kind::Inner(error.into())),
        }
    }

    pub(crate) fn shed(shed: Shed) -> Self {
        Self(Kind::Shed(shed))
    }

    pub(crate) fn lost() -> Self {
        Self(Kind::Lost)
    }

    /// The cause, if it is an `E`: the inner service's error, or [`Shed`].
    pub fn downcast_ref<E: StdError + 'static>(&self) -> Option<&E> {
        self.source()?.downcast_ref()
    }

    /// Whether the call that this request waited for panicked, or was dropped with its runtime.
    pub fn is_lost(&self) -> bool {
        matches!(self.0, Kind::Lost)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Inner(error) => write!(f, "the guarded service failed: {error}"),
            Kind::Shed(shed) => write!(f, "the request was shed: {shed}"),
            Kind::Lost => f.write_str("the shared call panicked or was dropped with its runtime"),
        }
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match &self.0 {
            Kind::Inner(error) => Some(&**error),
            Kind::Shed(shed) => Some(shed),
            Kind::Lost => None,
        }
    }
}

/// An option with a value that cannot work.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    option: &'static str,
    problem: String,
}

impl ConfigError {
    pub(crate) fn new(option: &'static str, problem: impl fmt::Display) -> Self {
        Self { option, problem: problem.to_string() }
    }

    /// The name of the builder method that was given the value.
    pub fn option(&self) -> &'static str {
        self.option
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid `{}`: {}", self.option, self.problem)
    }
}

impl StdError for ConfigError {}

#[track_caller]
pub(crate) fn or_panic<T>(built: Result<T, ConfigError>) -> T {
    match built {
        Ok(built) => built,
        Err(error) => panic!("tower-stampede: {error}"),
    }
}

/// An invalidation that did not take effect, or not everywhere.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidateError {
    problem: String,
    is_local_only: bool,
}

impl InvalidateError {
    #[cfg(feature = "http")]
    pub(crate) fn invalid(problem: String) -> Self {
        Self { problem, is_local_only: false }
    }

    #[cfg(feature = "redis")]
    pub(crate) fn local_only(cause: impl fmt::Display) -> Self {
        Self { problem: cause.to_string(), is_local_only: true }
    }

    /// Whether it took effect in this process, and will reach the fleet when the shared tier is
    /// back. If not, its target was malformed, and nothing was invalidated.
    pub fn is_local_only(&self) -> bool {
        self.is_local_only
    }
}

impl fmt::Display for InvalidateError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = if self.is_local_only {
            "invalidated in this process only, so far"
        } else {
            "cannot invalidate"
        };
        write!(f, "{what}: {}", self.problem)
    }
}

impl StdError for InvalidateError {}
