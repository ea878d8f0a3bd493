//! Which query parameters are in the key and the shared call.

use std::borrow::Cow;

use percent_encoding::percent_decode;
use smallvec::SmallVec;

use super::Mode;
use super::names::{NamePattern, is_listed, name_of};
use super::tracking::is_click_id;
use crate::http::syntax::starts_with_ignore_case;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct QueryRules {
    pub mode: Mode,
    pub keyed: Vec<NamePattern>,
    pub ignored: Vec<NamePattern>,
    pub only: Option<Vec<NamePattern>>,
}

pub(super) type Params<'a> = SmallVec<[&'a [u8]; 8]>;

impl QueryRules {
    #[inline]
    pub(super) fn takes_off(&self, param: &[u8]) -> bool {
        let name = &*decoded_name(param);
        let is_tracking = || match self.mode {
            Mode::Default => is_click_id(name),
            Mode::Public => is_click_id(name) || starts_with_ignore_case(name, "utm_"),
            Mode::TrustVary | Mode::Client => false,
        };
        (is_listed(name, &self.ignored) || self.only.as_ref().map_or_else(is_tracking, |only| !is_listed(name, only)))
            && !is_listed(name, &self.keyed)
            // Some servers also split at `;`, so such a parameter may hide one that matters.
            && !param.contains(&b';')
    }

    /// The parameters that stay. `may_take_off` can spare one that the rules would take off.
    #[inline]
    pub(super) fn kept<'a>(
        &self,
        query: &'a [u8],
        mut may_take_off: impl FnMut(&'a [u8]) -> bool,
    ) -> Params<'a> {
        let mut kept: Params =
            params(query).filter(|param| !(self.takes_off(param) && may_take_off(param))).collect();
        if self.mode == Mode::Public {
            sort_by_name(&mut kept);
        }
        kept
    }

    /// Appends `target`, which is a path or a URL, with only the parameters that stay.
    pub(super) fn write_target<'a>(
        &self,
        target: &'a [u8],
        may_take_off: impl FnMut(&'a [u8]) -> bool,
        out: &mut Vec<u8>,
    ) {
        let (path, query) = split_target(target);
        out.extend_from_slice(path);
        write_query(&query.map(|query| self.kept(query, may_take_off)).unwrap_or_default(), out);
    }
}

/// What is before the first `?`, and what is after it.
pub(super) fn split_target(target: &[u8]) -> (&[u8], Option<&[u8]>) {
    let mut parts = target.splitn(2, |&byte| byte == b'?');
    (parts.next().unwrap_or_default(), parts.next())
}

#[inline]
pub(super) fn params(query: &[u8]) -> impl Iterator<Item = &[u8]> {
    query.split(|&byte| byte == b'&')
}

/// The sort is stable, since the order of one name's values matters.
pub(super) fn sort_by_name(params: &mut [&[u8]]) {
    params.sort_by_key(|param| decoded_name(param));
}

#[inline]
pub(super) fn write_query(params: &[&[u8]], out: &mut Vec<u8>) {
    for (index, param) in params.iter().enumerate() {
        out.push(if index == 0 { b'?' } else { b'&' });
        out.extend_from_slice(param);
    }
}

#[inline]
fn decoded_name(param: &[u8]) -> Cow<'_, [u8]> {
    percent_decode(name_of(param)).into()
}
