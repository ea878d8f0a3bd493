//! Decides whose address a shared call carries.
//!
//! The address cannot be removed, since many apps take the lack of one to mean "from inside". Nor can
//! it always be replaced, since a link that works once may record who followed it. So a URL's first
//! address is in the key, and the second causes the call that a stranger would make. Once a route has
//! given a stranger a page, its other URLs skip the first step.
//!
//! A link may also send its visitor back to the page that it is on. So until a route has given anyone a
//! page, that first step has the `Referer` of a click within the site too.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use http::request::Parts;
use http::response;

use super::dialect::Dialect;
use super::request::{Audience, KeyedRequest};
use super::response::Judgement;
use crate::memory::Table;
use crate::sync::{BiasedLock, Mutex, lock};

/// Forgetting a URL or a route costs one more call.
const MOST_REMEMBERED: usize = 8192;

pub(super) struct Audiences {
    /// Whether any key has been warmed, so that requests should look for such an entry first.
    has_warmed: AtomicBool,
    urls: Mutex<Table<Askers>>,
    /// The routes that have given a page, each with whether they have given one to a stranger.
    routes: BiasedLock<Table<bool>>,
    hasher: ahash::RandomState,
}

/// Who has asked for a URL.
#[derive(Clone, Copy, PartialEq)]
enum Askers {
    One(u64),
    Several,
    /// It has redirected a click, so each takes the first step until it answers otherwise.
    Redirected,
}

impl Audiences {
    pub fn new() -> Self {
        let [a, b, c, d] = rand::random();
        let hasher = ahash::RandomState::with_seeds(a, b, c, d);
        let (urls, routes) = (Table::new(), Table::new());
        Self {
            has_warmed: false.into(),
            urls: Mutex::new(urls),
            routes: BiasedLock::new(routes),
            hasher,
        }
    }

    #[inline]
    pub fn has_warmed(&self) -> bool {
        self.has_warmed.load(Relaxed)
    }

    pub fn note_warming(&self) {
        self.has_warmed.store(true, Relaxed);
    }

    /// Notes that `address` asks for `url`, and returns whether the handler is to see that address.
    pub fn is_only_address(&self, route: Option<&str>, url: [&[u8]; 2], address: &[u8]) -> bool {
        if route.is_some_and(|route| self.pages_of(route) == Some(true)) {
            return false;
        }
        let (url, address) = (self.hasher.hash_one(url), self.hasher.hash_one(address));
        let mut urls = lock(&self.urls);
        let askers = match urls.get(url).copied() {
            None => Askers::One(address),
            Some(Askers::One(known)) if known != address => Askers::Several,
            Some(askers) => askers,
        };
        remember(&mut urls, url, askers);
        askers != Askers::Several
    }

    /// Learns from the response to a shared call.
    pub fn note_answer<D: Dialect>(
        &self,
        request: &KeyedRequest,
        response: &response::Parts,
        judgement: &Judgement,
    ) {
        let is_shareable = matches!(judgement, Judgement::Shareable(_));
        let is_for_many = request.audience != Audience::OneAddress;
        if request.has_own_referer || !(is_for_many || request.admitted.carriers.is_empty()) {
            let (url, mut urls) = (self.hasher.hash_one(request.url()), lock(&self.urls));
            if is_shareable || !response.status.is_redirection() {
                (urls.get(url) == Some(&Askers::Redirected)).then(|| urls.remove(url));
            } else if request.has_own_referer {
                remember(&mut urls, url, Askers::Redirected);
            }
        }
        if let Some(route) =
            D::route(&request.head).filter(|_| is_shareable && D::is_success(response))
            && self.pages_of(route) < Some(is_for_many)
        {
            self.routes.write(|routes| remember(routes, self.hasher.hash_one(route), is_for_many));
        }
    }

    pub fn has_given_page(&self, route: Option<&str>) -> bool {
        route.is_some_and(|route| self.pages_of(route).is_some())
    }

    fn pages_of(&self, route: &str) -> Option<bool> {
        self.routes.read(|routes| routes.get(self.hasher.hash_one(route)).copied())
    }
}

fn remember<T>(table: &mut Table<T>, hash: u64, value: T) {
    if table.insert(hash, value, 1).is_none() && table.weight() > MOST_REMEMBERED {
        table.evict();
    }
}

/// The pattern of the axum route that the request has matched.
pub(super) fn matched_path(_request: &Parts) -> Option<&str> {
    #[cfg(feature = "axum")]
    return _request.extensions.get().map(axum::extract::MatchedPath::as_str);
    #[cfg(not(feature = "axum"))]
    None
}
