//! Invalidation by URL: asked for, or implied by an unsafe request (RFC 9111, 4.4; RFC 9875).

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::{CONTENT_LOCATION, LOCATION};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode, Uri};
use iri_string::types::{UriAbsoluteStr, UriReferenceStr};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::Http;
use super::bypass::Invalidates;
use super::dialect::{Dialect, Web};
use super::request::{KeyRules, Target, host_label, path_label, queries_label, url_labels};
use super::response::{group_label, groups_to_invalidate};
use crate::engine::Engine;
use crate::label::{Label, LabelKind, Selector, Severity};
use crate::sync::lock;
use crate::{InvalidateError, Invalidation, StampedeGuardLayer};

/// What people leave unescaped in URLs, and parsers refuse. Labels hold it unescaped again.
const UNWISE: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'<')
    .add(b'>')
    .add(b'\\')
    .add(b'^')
    .add(b'`')
    .add(b'{')
    .add(b'|')
    .add(b'}');

impl<D: Web> StampedeGuardLayer<Http<D>> {
    /// Invalidates one URL, in all its variants and under either scheme.
    ///
    /// `https://shop.test/search?q=tea` names it on one host, and `/search?q=tea` on all. The order
    /// of its parameters does not matter.
    ///
    /// ```
    /// # use tower_stampede::*;
    /// # async fn purge(guard: StampedeGuardLayer) -> Result<(), InvalidateError> {
    /// guard.invalidate_url("https://shop.test/search?q=tea").await?;
    /// # Ok(()) }
    /// ```
    pub fn invalidate_url(&self, url: impl AsRef<str>) -> Invalidation<Http<D>> {
        let url = url.as_ref().trim();
        let uri = Uri::try_from(escape(url.as_bytes())).ok();
        let purge = match uri.filter(|uri| uri.scheme().is_some() || url.starts_with('/')) {
            Some(uri) => {
                let host = uri.authority().map(|authority| authority.as_str().as_bytes());
                Ok(self.0.engine.protocol.url_selectors(&uri, host))
            }
            None => Err(InvalidateError::invalid(format!(
                "{url:?} is not a URL that starts with a scheme or with `/`"
            ))),
        };
        self.invalidation(purge)
    }

    /// Invalidates one path, over all hosts, queries and variants.
    ///
    /// It is the path as clients send it, with the prefix of any nested router.
    ///
    /// ```
    /// # use tower_stampede::*;
    /// # async fn purge(guard: StampedeGuardLayer) -> Result<(), InvalidateError> {
    /// guard.invalidate_path("/products/7").await?;
    /// # Ok(()) }
    /// ```
    pub fn invalidate_path(&self, path: impl AsRef<str>) -> Invalidation<Http<D>> {
        self.invalidation(label_of(path.as_ref().trim()).map(|mut label| {
            label.push(0);
            [Selector::Label(Label::new(LabelKind::Url, label))]
        }))
    }

    /// Invalidates every path that starts with `prefix`, over all hosts, queries and variants.
    ///
    /// `/news` covers `/newsletter` too; `/news/` does not. A final `*` changes nothing.
    pub fn invalidate_prefix(&self, prefix: impl AsRef<str>) -> Invalidation<Http<D>> {
        let prefix = prefix.as_ref().trim().trim_end_matches('*');
        self.invalidation(
            label_of(prefix).map(|label| [Selector::Prefix(Label::new(LabelKind::Url, label))]),
        )
    }
}

impl<D> Http<D> {
    /// A URL as each scope on the store labels it.
    fn url_selectors(&self, uri: &Uri, host: Option<&[u8]>) -> Vec<Selector<Arc<[u8]>>> {
        let (path, query) = (uri.path().as_bytes(), uri.query().map(str::as_bytes));
        let mut labels: Vec<_> = lock(&self.query_rules)
            .iter()
            .flat_map(|rules| url_labels(rules, path, query, host))
            .collect();
        labels.dedup();
        labels.into_iter().map(Selector::Label).collect()
    }
}

fn label_of(path: &str) -> Result<Vec<u8>, InvalidateError> {
    let problem = if !path.starts_with('/') {
        "does not start with `/`; for a whole URL use `invalidate_url`"
    } else if path.contains('?') {
        "has a query; for one query use `invalidate_url`"
    } else if path.contains(['{', '*']) {
        "is a pattern; use `invalidate_prefix`, or escape a literal `{` as %7B and `*` as %2A"
    } else {
        return Ok(path_label(path.as_bytes()));
    };
    Err(InvalidateError::invalid(format!("the path {path:?} {problem}")))
}

fn escape(url: &[u8]) -> String {
    percent_encode(url, UNWISE).to_string()
}

/// An unsafe request in flight.
pub(super) struct Write<D: Dialect> {
    engine: Engine<Http<D>>,
    labels: Vec<Label>,
    uri: Uri,
    host: Vec<u8>,
}

impl<D: Dialect> Write<D> {
    pub fn new(engine: &Engine<Http<D>>, rules: &KeyRules, request: &Parts) -> Self {
        let target = Target::of(request);
        let mut labels = Vec::new();
        // A write may change what any query of its path gives, such as a page of a list.
        rules.target.for_each_url(&target, |path, _, host| {
            labels.extend(url_labels(&rules.target.query, path, None, Some(host)));
            labels.push(queries_label(path, host));
        });
        Self { engine: engine.clone(), labels, uri: target.uri.clone(), host: target.host.to_vec() }
    }

    fn uri_on_same_host(&self, location: &HeaderValue) -> Option<Uri> {
        // Brackets belong in an IPv6 host alone, but are common in queries.
        let escape_all = |text: &[u8]| escape(text).replace('[', "%5B").replace(']', "%5D");
        let location = location.as_bytes().trim_ascii();
        let spellings = [escape(location), escape_all(location)];
        let reference = spellings.iter().find_map(|text| UriReferenceStr::new(text).ok())?;
        if reference
            .authority_str()
            .is_some_and(|host| !host_label(host.as_bytes()).eq(host_label(&self.host)))
        {
            return None;
        }
        let base = format!("http://host{}", escape_all(self.uri.path().as_bytes()));
        reference.resolve_against(UriAbsoluteStr::new(&base).ok()?).to_string().parse().ok()
    }
}

impl<D: Dialect> Invalidates for Write<D> {
    fn invalidate(
        mut self: Box<Self>,
        status: StatusCode,
        response: &HeaderMap,
    ) -> Option<BoxFuture<'static, ()>> {
        let mut purges = Vec::new();
        if status.is_success() || status.is_redirection() {
            let own = std::mem::take(&mut self.labels);
            let locations =
                [LOCATION, CONTENT_LOCATION].into_iter().flat_map(|name| response.get_all(name));
            let locations = locations.filter_map(|location| self.uri_on_same_host(location));
            purges.extend(
                locations
                    .flat_map(|uri| self.engine.protocol.url_selectors(&uri, Some(&self.host))),
            );
            purges.extend(own.into_iter().map(Selector::Label));
        }
        let groups = groups_to_invalidate(response);
        purges.extend(groups.iter().map(|group| Selector::Label(group_label(group, &self.host))));
        Some(self.engine.purge(&purges, Severity::Remove)?.map(drop).boxed())
    }
}
