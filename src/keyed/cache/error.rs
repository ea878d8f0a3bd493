//! The error of a function call, with its own type.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use crate::{Error, Shed};

/// Why a [`Cache`](super::Cache) gave no value. `E` is the loader's error.
///
/// ```
/// use std::io::{Error, ErrorKind};
/// use tower_stampede::CacheError;
///
/// fn status_of(error: &CacheError<Error>) -> u16 {
///     match error {
///         CacheError::Load(error) if error.kind() == ErrorKind::NotFound => 404,
///         CacheError::Shed(_) => 503,
///         _ => 500,
///     }
/// }
/// ```
#[derive(Debug, PartialEq, Eq)]
pub enum CacheError<E> {
    /// The loader's error, which all who waited for that call share.
    Load(Arc<E>),
    /// The call was turned away, to protect the origin.
    Shed(Shed),
    /// The call that this one waited for left no `E`. It panicked, hung, failed on another node, or was
    /// that of a loader with another type of error.
    Lost,
}

impl<E> CacheError<E> {
    /// The loader's error, if that is what this is.
    pub fn load_error(&self) -> Option<&E> {
        if let Self::Load(error) = self { Some(error) } else { None }
    }
}

impl<E: Send + Sync + 'static> CacheError<E> {
    #[cold]
    pub(super) fn of(error: Error) -> Self {
        let shed = || error.downcast_ref().copied().map(Self::Shed);
        error.loaded().map(Self::Load).or_else(shed).unwrap_or(Self::Lost)
    }
}

impl<E> Clone for CacheError<E> {
    fn clone(&self) -> Self {
        match self {
            Self::Load(error) => Self::Load(error.clone()),
            Self::Shed(shed) => Self::Shed(*shed),
            Self::Lost => Self::Lost,
        }
    }
}

impl<E: fmt::Display> fmt::Display for CacheError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Load(error) => error.fmt(f),
            Self::Shed(shed) => shed.fmt(f),
            Self::Lost => f.write_str("the shared call failed, and its error is not at hand"),
        }
    }
}

/// `E` need not be an `Error`, as anyhow's is not, so this shows it in place of giving it as a source.
impl<E: fmt::Debug + fmt::Display> StdError for CacheError<E> {}
