//! The errors that are answers, and not failures.

use std::error::Error as StdError;
use std::fmt;

use super::{Error, Keyed};
use crate::builder::Builder;

type Test<K> = Box<dyn Fn(&K, &Error) -> Option<Error> + Send + Sync>;
type Maker<K> = Box<dyn Fn(&K) -> Error + Send + Sync>;

pub(super) struct ExpectedErrors<K> {
    /// Each gives the answer that an error stands for, if it is one.
    tests: Vec<Test<K>>,
    makers: Vec<Maker<K>>,
}

/// The answer for a key that its batch's loader left out.
#[derive(Debug)]
pub(super) struct Absent;

/// # Errors that are answers, for `keyed` and `Cache`
impl<Req, K, V> Builder<Keyed<Req, K, V>> {
    /// Takes the error that `make` gives for a key as an answer, as a 404 is, and not as a failure. Errors
    /// are compared by their type and their `Debug` form.
    ///
    /// Such an answer replaces the stored value, so `stale_if_error` does not bring a deleted row back,
    /// and the circuit breaker does not count it. It goes to waiters on every node. It is kept for
    /// [`negative_ttl`](Self::negative_ttl), or else for a second at most if it is asked for twice.
    ///
    /// ```
    /// # use tower_stampede::Cache;
    /// # #[derive(Debug)] enum ShopError { NoProduct(u32) }
    /// # impl std::fmt::Display for ShopError { fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result { f.write_str("none") } }
    /// # impl std::error::Error for ShopError {}
    /// let names = Cache::<u32, String>::builder().expect_error(|id| ShopError::NoProduct(*id)).build();
    /// ```
    pub fn expect_error<E>(mut self, make: impl Fn(&K) -> E + Send + Sync + 'static) -> Self
    where
        E: StdError + Send + Sync + 'static,
    {
        let make = std::sync::Arc::new(move |key: &K| Error::portable(make(key)));
        let (expected, make_again) = (&mut self.target.expected, make.clone());
        expected.makers.push(Box::new(move |key| make_again(key)));
        expected.tests.push(Box::new(move |key, error| {
            let form = format!("{:?}", error.cause::<E>()?);
            Some(make(key)).filter(|made| made.portable_form() == Some(&form))
        }));
        self
    }

    /// As [`expect_error`](Self::expect_error), for the errors that pass `test`. Another node cannot make
    /// these again, so each node makes its own call.
    pub fn expect_error_if<E>(mut self, test: impl Fn(&E) -> bool + Send + Sync + 'static) -> Self
    where
        E: StdError + Send + Sync + 'static,
    {
        let test = move |_: &K, error: &Error| test(error.cause()?).then(|| error.to_answer());
        self.target.expected.tests.push(Box::new(test));
        self
    }
}

impl<K> ExpectedErrors<K> {
    pub fn new() -> Self {
        let absence: Test<K> = Box::new(|_, error| error.is_absence().then(|| error.clone()));
        Self { tests: vec![absence], makers: vec![Box::new(|_| Error::portable(Absent))] }
    }

    /// The answer that `error` stands for, unless it is a failure.
    pub fn answer_for(&self, key: &K, error: &Error) -> Option<Error> {
        self.tests.iter().find_map(|test| test(key, error))
    }

    /// The errors that another node may have had as the answer for `key`.
    #[cfg(feature = "tier")]
    pub fn portable(&self, key: &K) -> impl Iterator<Item = Error> {
        self.makers.iter().map(move |make| make(key))
    }
}

impl fmt::Display for Absent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the key has no value")
    }
}

impl StdError for Absent {}
