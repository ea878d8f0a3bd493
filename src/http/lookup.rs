//! Looks an admitted request up: it is a hit, or a miss under the key of its audience.

use std::ops::Range;
use std::sync::Arc;

use http::Response;
use http::request::Parts;
use http_body::Body;

use super::dialect::Dialect;
use super::request::{Admitted, Audience, KeyedRequest, Mode};
use super::response::{Stored, tailor};
use super::{CacheStatus, GuardBody, Http};
use crate::layer::Guard;

impl<D: Dialect> Guard<Http<D>> {
    /// The response from the store, if the fast path has one. On a miss, `key` is as it was.
    #[inline]
    pub(super) fn hit<B>(
        &self,
        key: &mut Vec<u8>,
        admitted: Admitted,
        request: &Parts,
    ) -> Option<Response<GuardBody<B>>>
    where
        GuardBody<B>: Body,
    {
        let (length, carriers) = (key.len(), admitted.carriers);
        let mut audience = match () {
            () if carriers.is_empty() => Audience::OneAddress,
            () if self.is_warmed(key, admitted, request) => Audience::Anyone,
            () => Audience::Strangers,
        };
        let mut referer = None;
        loop {
            write_audience(audience, admitted, referer, request, key);
            let mut status = CacheStatus::Hit;
            let mut hit = self.engine.hit::<[u8], Vec<u8>, _>(
                key,
                |key, vary| self.scope.narrow(vary, &request.headers, admitted, key),
                |stored, stored_for| {
                    self.accepts(admitted, audience, request, stored, Some(stored_for))
                },
                |stored, stored_for, source| {
                    status = CacheStatus::from_source(source);
                    stored.replay(stored_for)
                },
            );
            if let Some(response) = &mut hit {
                tailor(response, &self.scope, admitted, request);
                self.scope.private_marker.iter().for_each(|it| it.mark(response.headers_mut()));
                self.engine.protocol.rules.reporting.amend(status, response);
                return hit;
            }
            key.truncate(length);
            match audience {
                Audience::Strangers if self.scope.mode() != Mode::Public => {
                    audience = Audience::OneAddress
                }
                Audience::OneAddress if referer.is_none() => {
                    referer = Some(self.scope.referer_of_click(&request.headers, admitted)?)
                }
                _ => return None,
            }
        }
    }

    /// Chooses the audience of a request that was no hit, and completes its key. `content` is where
    /// its body lies in `key`.
    pub(super) fn key_miss(
        &self,
        head: Parts,
        admitted: Admitted,
        key: &mut Vec<u8>,
        content: Range<usize>,
        is_warming: bool,
    ) -> KeyedRequest {
        let audiences = &self.engine.protocol.audiences;
        let (route, has_address) = (D::route(&head), !admitted.carriers.is_empty());
        let referer = self
            .scope
            .referer_of_click(&head.headers, admitted)
            .filter(|_| !audiences.has_given_page(route));
        let mut own_referer = None;
        let audience = if is_warming && admitted.mode != Mode::TrustVary {
            audiences.note_warming();
            Audience::Anyone
        } else if !has_address && (referer.is_none() || self.engine.knows::<[u8]>(key)) {
            Audience::OneAddress
        } else if self.is_warmed(key, admitted, &head) {
            Audience::Anyone
        } else if self.scope.mode() == Mode::Public || self.is_known_to_strangers(key, admitted) {
            Audience::Strangers
        } else {
            let (url, mut address) =
                ([&key[..admitted.url_length], &key[content.clone()]], Vec::new());
            admitted.carriers.write_own_key(&head, &mut address);
            address.extend(referer.into_iter().flatten());
            let is_only = audiences.is_only_address(route, url, &address);
            own_referer = referer.filter(|_| is_only);
            if is_only || !has_address { Audience::OneAddress } else { Audience::Strangers }
        };
        write_audience(audience, admitted, own_referer, &head, key);
        let (rules, key, has_own_referer) =
            (self.scope.clone(), Arc::from(&key[..]), own_referer.is_some());
        KeyedRequest {
            rules,
            head,
            admitted,
            audience,
            has_own_referer,
            key,
            content,
            spared: Vec::new(),
        }
    }

    /// Whether `stored` can answer the request. The key of [`Audience::Anyone`] is also that of
    /// requests with no address, whose answers must never reach those that have one.
    #[inline]
    pub(super) fn accepts(
        &self,
        admitted: Admitted,
        audience: Audience,
        request: &Parts,
        stored: &Stored,
        stored_for: Option<std::time::Duration>,
    ) -> bool {
        (stored.is_for_anyone || audience != Audience::Anyone || admitted.carriers.is_empty())
            && admitted.accepts(
                self.engine.protocol.rules.obey_reloads,
                &request.headers,
                stored,
                stored_for,
            )
    }

    /// Whether the key has an entry that was warmed or inserted, which is then the one to use.
    #[inline]
    fn is_warmed(&self, key: &mut Vec<u8>, admitted: Admitted, request: &Parts) -> bool {
        self.engine.protocol.audiences.has_warmed() && {
            let length = key.len();
            let narrow = |key: &mut Vec<u8>, vary: &_| {
                self.scope.narrow(vary, &request.headers, admitted, key)
            };
            let is_warmed =
                self.engine.has_entry::<[u8], _>(key, narrow, |stored| stored.is_for_anyone);
            key.truncate(length);
            is_warmed
        }
    }

    fn is_known_to_strangers(&self, key: &mut Vec<u8>, admitted: Admitted) -> bool {
        let length = key.len();
        admitted.carriers.write_strangers_key(key);
        let is_known = self.engine.knows::<[u8]>(key);
        key.truncate(length);
        is_known
    }
}

#[inline]
fn write_audience(
    audience: Audience,
    admitted: Admitted,
    referer: Option<&[u8]>,
    request: &Parts,
    key: &mut Vec<u8>,
) {
    match audience {
        Audience::OneAddress if !admitted.carriers.is_empty() => {
            admitted.carriers.write_own_key(request, key)
        }
        Audience::Strangers => admitted.carriers.write_strangers_key(key),
        Audience::OneAddress | Audience::Anyone => {}
    }
    // No header's line starts with `>`.
    if let Some(referer) = referer {
        key.push(b'>');
        key.extend_from_slice(referer);
        key.push(b'\n');
    }
}
