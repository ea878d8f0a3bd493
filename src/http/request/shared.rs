//! Makes the request of a shared call from its leader's: a shared response is made from its key.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use http::header::{ACCEPT_ENCODING, COOKIE, RANGE, REFERER};
use http::request::Parts;
use http::{HeaderValue, Uri};

use super::address::{Carrier, add_usual_carriers};
use super::cookies::{CookieRole, cookies, loggable_name};
use super::headers::HeaderRole;
use super::{Admitted, KeyRules, encoding};
use crate::http::response::{Directives, Vary};

/// With more parts to take off, finding those that `add_to_key` reads would take too long.
const MOST_PARTS_TRIED: usize = 128;

/// Whose address a shared call carries, and so who may have its answer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Audience {
    /// The request's own address is in the key, and the handler sees it. It may have none.
    OneAddress,
    /// A stranger's address stands in each of the request's carriers.
    Strangers,
    /// The key was warmed, so the call has a stranger's address in all the usual carriers.
    Anyone,
}

/// The head of a guarded request, with its key.
pub(crate) struct KeyedRequest {
    pub rules: Arc<KeyRules>,
    pub head: Parts,
    pub admitted: Admitted,
    pub audience: Audience,
    /// Its `Referer` is in its key, and so stays in the shared call.
    pub has_own_referer: bool,
    /// What the rules wrote, then the body if that is keyed, then the audience.
    pub key: Arc<[u8]>,
    pub content: Range<usize>,
    /// The parts that stay in the shared call because the key is made from them, by their number.
    pub spared: Vec<usize>,
}

/// A part of a request that the shared call goes without.
#[derive(Clone, Copy)]
pub(crate) enum Part<'a> {
    Header(&'a str),
    Cookie(&'a [u8]),
    Param(&'a [u8]),
    Address(Carrier),
    Extension(&'static str),
}

impl KeyedRequest {
    /// Its body, if that is keyed.
    pub fn content(&self) -> &[u8] {
        &self.key[self.content.clone()]
    }

    /// Its URL, and its body if that is keyed.
    pub fn url(&self) -> [&[u8]; 2] {
        [&self.key[..self.admitted.url_length], self.content()]
    }

    pub fn may_store(&self) -> bool {
        !(self.admitted.has_directives
            && Directives::from_cache_control(&self.head.headers).no_store)
    }

    /// Whether a shared call would be made of the very same request.
    pub fn is_sent_whole(&self) -> bool {
        let Admitted { has_parts_taken_off, is_head, is_conditional, .. } = self.admitted;
        !has_parts_taken_off && !is_head && !is_conditional && self.audience == Audience::OneAddress
    }

    pub fn is_range(&self) -> bool {
        self.admitted.is_conditional
            && !self.admitted.is_head
            && self.head.headers.contains_key(RANGE)
    }

    /// The key of this request's variant.
    pub fn variant_key(&self, vary: &Vary) -> Arc<[u8]> {
        let mut key = self.key.to_vec();
        self.rules.narrow(vary, &self.head.headers, self.admitted, &mut key);
        key.into()
    }

    /// The key of the variant that a shared call with the head `sent` was answered with.
    pub fn variant_key_of(&self, sent: &Parts, vary: &Vary) -> Arc<[u8]> {
        let mut key = self.key.to_vec();
        self.rules.narrow(
            vary,
            &sent.headers,
            Admitted { has_credentials: false, ..self.admitted },
            &mut key,
        );
        key.into()
    }

    /// The head of the shared call. The headers that `vary` names are in the key, and so they stay.
    /// `taken_off` hears of each part that does not.
    pub fn shared_head<'a>(
        &'a self,
        vary: Option<&Vary>,
        is_server: bool,
        mut taken_off: impl FnMut(Part<'a>),
    ) -> Parts {
        let mut number = 0;
        let mut head = self.head_without(|part| {
            let is_varied = |name| {
                vary.is_some_and(|vary| {
                    vary.names().any(|it| it == name && !self.admitted.hides_credentials_in(it))
                })
            };
            let stays = self.spared.contains(&number)
                || match part {
                    Part::Header(name) => {
                        is_varied(name) || (self.has_own_referer && name == REFERER)
                    }
                    Part::Address(carrier) => is_varied(carrier.name()),
                    _ => false,
                };
            number += 1;
            (!stays).then(|| taken_off(part)).is_some()
        });
        if self.audience == Audience::Anyone && is_server {
            add_usual_carriers(&mut head, |name| matches!(self.role(name), HeaderRole::Address(_)));
        }
        head
    }

    /// Finds the parts that `add_to_key` and `replace_path_in_key` read, by taking them off one by
    /// one. The response depends on those, so they must stay. Gives `None` if there are too many.
    pub fn find_spared(&self) -> Option<Vec<usize>> {
        let target = &self.rules.target;
        let (mut spared, mut count) = (Vec::new(), 0);
        if !target.has_closures() {
            return Some(spared);
        }
        let own = target.closures_of(&self.head);
        let without_all = self.head_without(|_| {
            count += 1;
            true
        });
        if target.closures_of(&without_all) != own {
            (count <= MOST_PARTS_TRIED).then_some(())?;
            for last in 0..count {
                let mut numbers = 0..;
                let head = self.head_without(|_| {
                    numbers.next().is_some_and(|it| it <= last && !spared.contains(&it))
                });
                spared.extend((target.closures_of(&head) != own).then_some(last));
            }
        }
        Some(spared)
    }

    fn role(&self, name: &str) -> HeaderRole {
        self.rules.headers.role(name, self.admitted.mode)
    }

    /// Offers `take_off` each part that is not in the key, always in the same order.
    fn head_without<'a>(&'a self, mut take_off: impl FnMut(Part<'a>) -> bool) -> Parts {
        let (own, rules, mut head) = (&self.head, &*self.rules, self.head.clone());
        for name in own.headers.keys() {
            match self.role(name.as_str()) {
                HeaderRole::Withheld if take_off(Part::Header(name.as_str())) => {
                    _ = head.headers.remove(name)
                }
                HeaderRole::Credential
                    if self.admitted.hides_credentials()
                        && take_off(Part::Header(name.as_str())) =>
                {
                    _ = head.headers.remove(name)
                }
                HeaderRole::AcceptEncoding => {
                    let reduced = encoding::reduced(&own.headers).unwrap_or("identity");
                    head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static(reduced));
                }
                HeaderRole::Cookie => {
                    let is_sent = |pair| {
                        matches!(
                            rules.cookies.role(pair, self.admitted.mode),
                            CookieRole::Keyed | CookieRole::Neutral
                        )
                    };
                    let kept: Vec<_> = cookies(&own.headers)
                        .filter(|pair| is_sent(pair) || !take_off(Part::Cookie(pair)))
                        .collect();
                    head.headers.remove(COOKIE);
                    head.headers.extend(
                        (!kept.is_empty()).then(|| (COOKIE, value_of(kept.join(&b"; "[..])))),
                    );
                }
                HeaderRole::OriginalUrl => {
                    head.headers.remove(name);
                    for line in own.headers.get_all(name) {
                        let mut url = Vec::new();
                        rules.target.query.write_target(
                            line.as_bytes(),
                            |param| take_off(Part::Param(param)),
                            &mut url,
                        );
                        head.headers.append(name, value_of(url));
                    }
                }
                _ => {}
            }
        }
        self.take_params_off(&own.uri, &mut head.uri, &mut take_off);
        #[cfg(feature = "axum")]
        if let (Some(axum::extract::OriginalUri(from)), Some(axum::extract::OriginalUri(to))) =
            (own.extensions.get(), head.extensions.get_mut())
        {
            self.take_params_off(from, to, &mut take_off);
        }
        for hidden in &rules.extensions.hidden {
            if (hidden.is_in)(&own.extensions) && take_off(Part::Extension(hidden.name)) {
                (hidden.remove)(&mut head.extensions);
            }
        }
        let carriers = self.admitted.carriers;
        for carrier in carriers
            .iter()
            .filter(|it| self.audience != Audience::OneAddress && take_off(Part::Address(*it)))
        {
            carrier.replace(&mut head, carriers.hops);
        }
        head
    }

    fn take_params_off<'a>(
        &self,
        from: &'a Uri,
        to: &mut Uri,
        take_off: &mut impl FnMut(Part<'a>) -> bool,
    ) {
        let Some(target) = from.path_and_query().filter(|target| target.query().is_some()) else {
            return;
        };
        let mut kept = Vec::new();
        self.rules.target.query.write_target(
            target.as_str().as_bytes(),
            |param| take_off(Part::Param(param)),
            &mut kept,
        );
        if kept != target.as_str().as_bytes() {
            let mut parts = from.clone().into_parts();
            parts.path_and_query = Some(kept.try_into().expect("it is made of a valid target"));
            *to = Uri::from_parts(parts).expect("only the query of a valid URI has changed");
        }
    }
}

fn value_of(bytes: Vec<u8>) -> HeaderValue {
    bytes.try_into().expect("it is made of valid values")
}

/// It shows the part's name, and never its value.
impl fmt::Display for Part<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name) = match *self {
            Self::Header(name) => ("header", Some(name)),
            Self::Cookie(pair) => ("cookie", loggable_name(pair)),
            Self::Param(pair) => ("query parameter", loggable_name(pair)),
            Self::Address(carrier) => ("address in", Some(carrier.name())),
            Self::Extension(name) => ("extension", Some(name)),
        };
        write!(f, "the {kind} `{}`", name.unwrap_or_default().escape_debug())
    }
}
