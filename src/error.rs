//! The errors of options and of invalidations.

use std::error::Error as StdError;
use std::fmt;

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
    reach: Reach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reach {
    #[cfg(feature = "http")]
    Nowhere,
    ThisProcess,
    SharedTier,
}

impl InvalidateError {
    #[cfg(feature = "http")]
    pub(crate) fn invalid(problem: String) -> Self {
        Self { problem, reach: Reach::Nowhere }
    }

    pub(crate) fn local_only(cause: impl fmt::Display) -> Self {
        Self { problem: cause.to_string(), reach: Reach::ThisProcess }
    }

    pub(crate) fn unconfirmed(cause: impl fmt::Display) -> Self {
        Self { problem: cause.to_string(), reach: Reach::SharedTier }
    }

    /// Whether it took effect in this process, and will reach the fleet when the shared tier is
    /// back.
    pub fn is_local_only(&self) -> bool {
        self.reach == Reach::ThisProcess
    }

    /// Whether it took effect here and in the shared tier, but some node did not say in time that it had
    /// applied it. If neither this nor `is_local_only` holds, its target was malformed.
    pub fn is_unconfirmed(&self) -> bool {
        self.reach == Reach::SharedTier
    }
}

impl fmt::Display for InvalidateError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.reach {
            #[cfg(feature = "http")]
            Reach::Nowhere => "cannot invalidate",
            Reach::ThisProcess => "invalidated in this process only, so far",
            Reach::SharedTier => "invalidated, but not every node has confirmed it",
        };
        write!(f, "{what}: {}", self.problem)
    }
}

impl StdError for InvalidateError {}
