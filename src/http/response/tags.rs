//! A response's tags: from its handler, or from `Cache-Groups` (RFC 9875).

use http::response::Parts;
use http::{HeaderMap, HeaderName};
use sfv::{BareItem, List, ListEntry, Parser};

use crate::Reason;
use crate::http::request::host_label;
use crate::http::syntax::joined;
use crate::label::{Label, LabelKind, MOST_TAGS, field};

pub(super) const CACHE_GROUPS: HeaderName = HeaderName::from_static("cache-groups");
pub(super) const CACHE_GROUP_INVALIDATION: HeaderName =
    HeaderName::from_static("cache-group-invalidation");

/// A response extension that tags the response, for
/// [`invalidate_tag`](crate::StampedeGuardLayer::invalidate_tag).
///
/// Unlike the `Cache-Groups` header, which does the same, it is not sent to the client.
///
/// ```
/// use axum::{Extension, extract::Path, response::IntoResponse};
/// use tower_stampede::Tags;
///
/// async fn product(Path(id): Path<u32>) -> impl IntoResponse {
///     (Extension(Tags::new([format!("product:{id}")])), "a product page")
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tags(pub(crate) Vec<String>);

impl Tags {
    /// The given tags. Letter case matters; spaces around a tag do not. A response with more than
    /// 1,000 is not shared.
    pub fn new(tags: impl IntoIterator<Item: Into<String>>) -> Self {
        Self(tags.into_iter().map(Into::into).collect())
    }
}

/// A response whose groups cannot be read could not be invalidated, so it is not shared.
pub(super) fn labels(response: &Parts, host: &[u8]) -> Result<Vec<Label>, Reason> {
    let groups = groups(&response.headers, CACHE_GROUPS).ok_or(Reason::InvalidCacheGroups)?;
    let tags = response.extensions.get::<Tags>().into_iter().flat_map(|tags| &tags.0);
    let tags = tags.chain(&groups).take(MOST_TAGS + 1);
    let labels: Vec<_> = tags.map(|tag| group_label(tag, host)).collect();
    (labels.len() <= MOST_TAGS).then_some(labels).ok_or(Reason::TooLarge)
}

/// A tag within one host, which is as far as `Cache-Group-Invalidation` reaches.
pub(crate) fn group_label(tag: &str, host: &[u8]) -> Label {
    Label {
        kind: LabelKind::Tag,
        bytes: field(tag.trim().bytes()).chain(host_label(host)).collect(),
    }
}

/// The tags that the response to a write names.
pub(crate) fn groups_to_invalidate(response: &HeaderMap) -> Vec<String> {
    groups(response, CACHE_GROUP_INVALIDATION).unwrap_or_else(|| {
        tracing::warn!("ignored a Cache-Group-Invalidation header that is not a list of strings");
        Vec::new()
    })
}

/// Reads a list of strings, whose quotes people often leave out. `None` if it is malformed.
fn groups(headers: &HeaderMap, field: HeaderName) -> Option<Vec<String>> {
    let Some(text) = joined(headers, field) else { return Some(Vec::new()) };
    let name = |member| match member {
        ListEntry::Item(item) => match item.bare_item {
            BareItem::String(name) => Some(name.into()),
            BareItem::Token(name) => Some(name.into()),
            BareItem::Integer(name) => Some(name.to_string()),
            _ => None,
        },
        ListEntry::InnerList(_) => None,
    };
    Parser::new(&text).parse::<List>().ok()?.into_iter().map(name).collect()
}
