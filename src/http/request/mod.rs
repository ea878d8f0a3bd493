//! Which requests are guarded, which of them are equal, and what the shared call is made of.
//!
//! Each part of a request is keyed, sent without being keyed, taken off, or makes it bypass. [`key`]
//! writes the first kind down, and [`shared`] removes the third.

mod address;
mod cookies;
mod encoding;
mod extensions;
mod filter;
mod headers;
mod key;
mod names;
mod neutral;
mod query;
mod redirect;
mod rules;
mod shared;
mod target;
mod tracking;

pub(super) use self::address::Carriers;
pub(super) use self::cookies::{CookieRole, cookies, loggable_name, sets_tracking_cookie};
pub(super) use self::extensions::HiddenExtension;
pub(super) use self::filter::PathPattern;
pub(super) use self::headers::HeaderRole;
pub(super) use self::key::{Admitted, KeyBuffer};
pub(super) use self::names::NamePattern;
pub use self::names::Names;
pub(super) use self::neutral::{is_connection_header, is_trace_header};
pub(super) use self::query::QueryRules;
pub use self::rules::KeyRules;
pub(super) use self::rules::{Effect, Mode};
pub(super) use self::shared::{Audience, KeyedRequest};
pub(crate) use self::target::{
    Extractor, Target, host_label, host_of, path_label, queries_label, url_labels,
};
