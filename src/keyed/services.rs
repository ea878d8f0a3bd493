//! Keeps the entries of different services apart, when one guard wraps several.

use std::any::{TypeId, type_name};
use std::borrow::Borrow;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::Location;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use equivalent::Equivalent;
use futures_util::future::Either;

use crate::sync::{Mutex, lock};

/// This many boxed services from one place in the source are kept apart.
const MOST_BOXED: usize = 32;

/// The user's key, and the service that it was given to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ServiceKey<K> {
    pub(super) key: K,
    /// It is zero for as long as the guard wraps one service.
    pub(super) service: u64,
}

impl<K> ServiceKey<K> {
    pub(super) fn lone(key: K) -> Self {
        Self { key, service: 0 }
    }
}

/// Finds the entry of a lone service's key, without making the key.
pub(super) struct BorrowedKey<'a, Q: ?Sized>(pub &'a Q);

impl<Q: Hash + ?Sized> Hash for BorrowedKey<'_, Q> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        ServiceKey::lone(self.0).hash(state);
    }
}

impl<K: Borrow<Q>, Q: Eq + ?Sized> Equivalent<ServiceKey<K>> for BorrowedKey<'_, Q> {
    #[inline]
    fn equivalent(&self, other: &ServiceKey<K>) -> bool {
        other.service == 0 && self.0 == other.key.borrow()
    }
}

tokio::task_local! {
    /// Stands for the guard and the user's key of the call that is running.
    static CALLING: u64;
}

#[derive(Default)]
pub(super) struct Services {
    known: Mutex<Vec<Known>>,
    are_several: AtomicBool,
}

struct Known {
    identity: (TypeId, Option<&'static Location<'static>>),
    id: u64,
    /// Whether it was wrapped inside a task, as for a request, and not at start-up.
    #[cfg_attr(not(feature = "tier"), expect(dead_code))]
    is_late: bool,
}

impl Services {
    /// The id of the service `S`, which is the same on every node that wraps the same services.
    ///
    /// Each function and closure has a type of its own. A box hides the type, so each boxed service
    /// counts as a new one, until so many have come from one place that it must be one service,
    /// wrapped anew for each request.
    #[track_caller]
    pub fn register<S: 'static>(&self) -> u64 {
        let name = type_name::<S>();
        let is_erased = name.contains("tower::util::boxed") || name.contains("<fn(");
        let identity = (TypeId::of::<S>(), is_erased.then_some(Location::caller()));
        let mut known = lock(&self.known);
        let mut alike = known.iter().filter(|it| it.identity == identity);
        if let Some(it) = alike.nth(if is_erased { MOST_BOXED } else { 0 }) {
            return it.id;
        }
        // A name outlasts a rebuild, so it is used alone where it can be. The closures of one function
        // share theirs, and nodes may come to them in any order.
        let mut hasher = DefaultHasher::new();
        let closure = name.contains("{{closure}}").then_some(identity.0);
        let earlier = known.iter().filter(|it| it.identity == identity).count();
        (name, closure, identity.1, earlier).hash(&mut hasher);
        let id = hasher.finish().max(1);
        known.push(Known { identity, id, is_late: tokio::task::try_id().is_some() });
        self.are_several.store(known.len() > 1, Relaxed);
        id
    }

    /// The first service, if it may be only the one that this node's first request happened to need.
    #[cfg(feature = "tier")]
    pub fn first_if_late(&self) -> Option<u64> {
        lock(&self.known).first().filter(|it| it.is_late).map(|it| it.id)
    }

    #[inline]
    pub fn key<K>(&self, key: K, service: u64) -> ServiceKey<K> {
        ServiceKey { key, service: if self.are_several.load(Relaxed) { service } else { 0 } }
    }

    /// Runs the call for `key`, so that [`is_calling`](Self::is_calling) can tell.
    pub fn calling<K: Hash, F: Future>(
        &self,
        key: &ServiceKey<K>,
        call: F,
    ) -> impl Future<Output = F::Output> + use<K, F> {
        match self.mark(key) {
            Some(mark) => Either::Left(CALLING.scope(mark, call)),
            None => Either::Right(call),
        }
    }

    /// Whether the running code serves the same key for another of the guard's services, as it does
    /// when the guard is applied twice.
    pub fn is_calling<K: Hash>(&self, key: &ServiceKey<K>) -> bool {
        CALLING.try_with(|mark| self.mark(key) == Some(*mark)).unwrap_or(false)
    }

    fn mark<K: Hash>(&self, key: &ServiceKey<K>) -> Option<u64> {
        (key.service != 0).then(|| {
            let mut hasher = DefaultHasher::new();
            (std::ptr::from_ref(self), &key.key).hash(&mut hasher);
            hasher.finish()
        })
    }

    /// `key` as it is for a lone service, and then for each of several.
    pub fn all_keys<K: Clone>(&self, key: K) -> Vec<ServiceKey<K>> {
        let known = lock(&self.known);
        let ids = known.iter().map(|it| it.id).filter(|_| known.len() > 1);
        [0].into_iter().chain(ids).map(|service| ServiceKey { key: key.clone(), service }).collect()
    }
}
