//! The URL of a request: its part of the key, and the labels that purges find it by.

use std::borrow::Cow;
use std::sync::Arc;

use http::header::HOST;
use http::request::Parts;
use http::uri::Scheme;
use http::{HeaderValue, Uri};
use percent_encoding::percent_decode;

use super::query::{QueryRules, sort_by_name, split_target, write_query};
use crate::Reason;
use crate::label::{Label, LabelKind};

/// Appends a part of the key, or returns `false` for the request to bypass the guard.
pub(crate) type Extractor = Arc<dyn Fn(&Parts, &mut Vec<u8>) -> bool + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct TargetRules {
    pub query: QueryRules,
    /// Stands for the path and query.
    pub replacement: Option<Extractor>,
    pub additions: Vec<Extractor>,
    pub ignores_host: bool,
}

pub(crate) struct Target<'a> {
    request: &'a Parts,
    /// The URI as the client sent it.
    pub uri: &'a Uri,
    /// The URI as the inner service will see it, where a router has changed it.
    routed: Option<&'a Uri>,
    pub host: &'a [u8],
    /// The URI's authority, where `Host` names another, as in a proxy's request to its upstream.
    upstream: Option<&'a [u8]>,
}

impl<'a> Target<'a> {
    pub fn of(request: &'a Parts) -> Self {
        Self::with_host(request, request.headers.get(HOST))
    }

    #[inline]
    pub fn with_host(request: &'a Parts, host: Option<&'a HeaderValue>) -> Self {
        let host = host_of(&request.uri, host);
        let original = original_uri(request);
        Self {
            request,
            uri: original.unwrap_or(&request.uri),
            routed: original.and(Some(&request.uri)),
            host,
            upstream: authority(&request.uri)
                .filter(|authority| !authority.eq_ignore_ascii_case(host)),
        }
    }

    /// The names that the target's host goes by.
    pub fn hosts(&self) -> impl Iterator<Item = &'a [u8]> {
        std::iter::once(self.host).chain(self.upstream)
    }

    /// What a router has taken off the front of the path.
    fn mount(&self) -> &'a str {
        let path = self.uri.path();
        self.routed.map_or("", |routed| path.strip_suffix(routed.path()).unwrap_or(path))
    }
}

/// The `Host` header, or where HTTP/2 and clients put the same.
#[inline]
pub(crate) fn host_of<'a>(uri: &'a Uri, host: Option<&'a HeaderValue>) -> &'a [u8] {
    host.map(HeaderValue::as_bytes).or(authority(uri)).unwrap_or_default()
}

#[inline]
fn authority(uri: &Uri) -> Option<&[u8]> {
    uri.authority().map(|authority| authority.as_str().as_bytes())
}

#[cfg(feature = "axum")]
#[inline]
fn original_uri(request: &Parts) -> Option<&Uri> {
    let axum::extract::OriginalUri(original) = request.extensions.get()?;
    // Routing keeps the authority. With another, this is a proxied request on its way out.
    (original.authority() == request.uri.authority() && *original != request.uri)
        .then_some(original)
}

#[cfg(not(feature = "axum"))]
fn original_uri(_: &Parts) -> Option<&Uri> {
    None
}

impl TargetRules {
    /// Writes the target's URL to the empty `key`, and returns whether any parameter was taken off.
    /// Each field ends in a line break, which none can hold, or starts with its length.
    #[inline]
    pub fn write_url(&self, target: &Target, key: &mut Vec<u8>) -> Result<bool, Reason> {
        if authority(&target.request.uri).is_some_and(|authority| authority.contains(&b'@')) {
            return Err(Reason::Authorization);
        }
        // HTTP/1 requests carry no scheme.
        if let Some(scheme) = target.request.uri.scheme().filter(|scheme| **scheme != Scheme::HTTP)
        {
            key.extend_from_slice(scheme.as_str().as_bytes());
        }
        key.push(b'\n');
        key.extend_from_slice(if self.ignores_host { &[] } else { target.host });
        key.push(b'\n');
        if let Some(upstream) = target.upstream.filter(|_| !self.ignores_host) {
            key.extend_from_slice(upstream);
        }
        key.make_ascii_lowercase();
        key.push(b'\n');

        if let Some(replacement) = &self.replacement {
            key.extend_from_slice(target.mount().as_bytes());
            key.push(b'\n');
            write_extracted(replacement, target.request, key)?;
            return Ok(self.write_path_and_query(target.uri, &mut Vec::new()));
        }
        let is_reduced = self.write_path_and_query(target.uri, key);
        if let Some(routed) = target.routed {
            key.push(b' ');
            self.write_path_and_query(routed, key);
        }
        key.push(b'\n');
        Ok(is_reduced)
    }

    #[inline]
    pub fn write_additions(&self, request: &Parts, key: &mut Vec<u8>) -> Result<(), Reason> {
        self.additions.iter().try_for_each(|addition| write_extracted(addition, request, key))
    }

    pub fn has_closures(&self) -> bool {
        self.replacement.is_some() || !self.additions.is_empty()
    }

    /// All that the user's closures make of `request`.
    pub fn closures_of(&self, request: &Parts) -> Option<Vec<u8>> {
        let mut key = Vec::new();
        let mut closures = self.replacement.iter().chain(&self.additions);
        closures.try_for_each(|closure| write_extracted(closure, request, &mut key)).ok()?;
        Some(key)
    }

    #[inline]
    fn write_path_and_query(&self, uri: &Uri, key: &mut Vec<u8>) -> bool {
        key.extend_from_slice(uri.path().as_bytes());
        let mut is_reduced = false;
        if let Some(query) = uri.query() {
            let note = |_| {
                is_reduced = true;
                true
            };
            write_query(&self.query.kept(query.as_bytes(), note), key);
        }
        is_reduced
    }

    /// Calls `each` with the path, query and host of every URL that names the target.
    pub fn for_each_url(&self, target: &Target, mut each: impl FnMut(&[u8], Option<&[u8]>, &[u8])) {
        let mut alias = self
            .replacement
            .as_ref()
            .map(|_| target.mount().as_bytes().to_vec())
            .unwrap_or_default();
        let has_alias =
            self.replacement.as_ref().is_some_and(|extract| extract(target.request, &mut alias));
        for host in target.hosts() {
            each(target.uri.path().as_bytes(), target.uri.query().map(str::as_bytes), host);
            if has_alias {
                let (path, query) = split_target(&alias);
                each(path, query, host);
            }
        }
    }

    /// The labels by which purges find the target's entry.
    pub fn labels(&self, target: &Target) -> Vec<Label> {
        let mut labels = Vec::with_capacity(1);
        self.for_each_url(target, |path, query, host| {
            labels.extend(url_labels(&self.query, path, query, Some(host)));
            labels.extend(query.map(|_| queries_label(path, host)));
        });
        labels
    }
}

/// The label of a URL with its parameters sorted, so that their order does not matter to a purge.
/// Without a host, it covers the URL on every host.
///
/// The label of the parameters in their own order follows, if it differs, since purges in format
/// version 1 name that one.
pub(crate) fn url_labels(
    rules: &QueryRules,
    path: &[u8],
    query: Option<&[u8]>,
    host: Option<&[u8]>,
) -> impl Iterator<Item = Label> {
    let label = |params: &[&[u8]]| {
        let mut label = path_label(path);
        label.push(0);
        for param in params {
            push_decoded(&mut label, param);
            label.push(b'&');
        }
        label.push(0);
        label.extend(host.into_iter().flat_map(host_label));
        Label::new(LabelKind::Url, label)
    };
    let kept = query.map(|query| rules.kept(query, |_| true)).unwrap_or_default();
    let mut sorted = kept.clone();
    sort_by_name(&mut sorted);
    std::iter::once(label(&sorted)).chain((sorted != kept).then(|| label(&kept)))
}

/// The label of all the URLs that have a query, with one path on one host.
pub(crate) fn queries_label(path: &[u8], host: &[u8]) -> Label {
    let mut label = path_label(path);
    label.push(0);
    label.extend(host_label(host));
    Label::new(LabelKind::Queries, label)
}

fn write_extracted(extract: &Extractor, request: &Parts, key: &mut Vec<u8>) -> Result<(), Reason> {
    let length_at = key.len();
    key.extend_from_slice(&[0; 4]);
    extract(request, key).then_some(()).ok_or(Reason::Skipped)?;
    // A length that does not fit belongs to a key that is too long to be used.
    let length = ((key.len() - length_at) as u32).to_be_bytes();
    key[length_at..][..4].copy_from_slice(&length);
    Ok(())
}

/// The start of the label of every URL whose path starts with `path`, however that is escaped.
pub(crate) fn path_label(path: &[u8]) -> Vec<u8> {
    let mut label = Vec::with_capacity(path.len() + 64);
    push_decoded(&mut label, path);
    label
}

fn push_decoded(label: &mut Vec<u8>, text: &[u8]) {
    // A zero would end the field.
    label.extend(Cow::from(percent_decode(text)).iter().map(|byte| *byte.max(&1)));
}

/// A host as labels end in it: in lower case, without a default port.
pub(crate) fn host_label(host: &[u8]) -> impl Iterator<Item = u8> {
    let host = host.strip_suffix(b":80").or(host.strip_suffix(b":443")).unwrap_or(host);
    host.iter().map(u8::to_ascii_lowercase).chain([0])
}
