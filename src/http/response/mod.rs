//! Which responses are shared, for how long, and how each caller gets one.

#![expect(missing_debug_implementations, reason = "unnameable by users, and full of header values")]

mod conditional;
mod directives;
mod downstream;
mod failure;
mod lifetime;
mod replica;
mod revalidation;
mod sharing;
mod stored;
mod tags;
mod values;
mod vary;

pub(super) use self::conditional::{make_plain, tailor};
pub(super) use self::directives::Directives;
pub(crate) use self::downstream::PrivateMarker;
pub(super) use self::failure::{Failure, service_error, shared_error};
pub(super) use self::revalidation::{add_validators, freshen};
pub use self::sharing::Share;
pub(super) use self::sharing::{Exchange, Judgement, Sharing, is_endless};
pub(crate) use self::stored::Stored;
pub(super) use self::stored::shareable_fields;
pub use self::tags::Tags;
pub(super) use self::tags::group_label;
pub(crate) use self::tags::groups_to_invalidate;
pub(super) use self::vary::Vary;
