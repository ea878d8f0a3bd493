//! HTTP keys and responses as bytes.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{AGE, CACHE_STATUS, VARY};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use serde_bytes::Bytes as Raw;

use super::dialect::{Conclusion, Dialect};
use super::response::{Exchange, Failure, Judgement, Stored, Vary};
use super::{Http, Share, Tags};
use crate::freshness::{Expiry, Lifetime};
use crate::tier::codec::{Portable, millis, pack};
use crate::{ConfigError, Error};

type Fields<'a> = Vec<(&'a str, &'a Raw)>;

/// Status, headers, body, trailers, age, whether it serves only HEAD, and its `Tags` and `Share::For`.
/// Times are in milliseconds.
type Packed<'a> =
    (u16, Fields<'a>, &'a Raw, Option<Fields<'a>>, u64, bool, Option<Vec<String>>, Option<u64>);

impl<D: Dialect> Portable for Http<D> {
    const NAME: &'static str = "http";

    fn encode_key(key: &Arc<[u8]>) -> Option<impl AsRef<[u8]>> {
        Some(key)
    }

    fn check_can_share(&self) -> Result<(), ConfigError> {
        self.dialect.check_can_share()
    }

    /// A derived layer's rules need no word here, since they are in its keys.
    fn join_fleet(&mut self) -> Vec<u8> {
        self.key_rules.describe()
    }

    fn expiry_of(&self, stored: &Stored, _: Duration) -> Option<Expiry> {
        (!stored.has_inner_lifetimes).then_some(())?;
        let (mut head, ()) = Response::new(()).into_parts();
        (head.status, head.headers) = (stored.status, stored.content.headers.clone());
        stored.share.map(|share| head.extensions.insert(share));
        let mut expiry =
            match self.rules.judge(&head, &Exchange::of_stored::<D>(&head, stored.is_private)) {
                Judgement::Shareable(sharing) => sharing.expiry,
                _ => Expiry { lifetime: Lifetime::WaitersOnly, ..Expiry::default() },
            };
        if D::conclude(stored) == Conclusion::NotFound {
            expiry.lifetime = Lifetime::Negative;
        }
        Some(expiry)
    }

    fn encode_value(stored: &Stored) -> Option<Vec<u8>> {
        // What the guard added is left for the reader to add.
        let mut headers = fields(&stored.content.headers);
        headers.retain(|(name, _)| *name != AGE);
        if let Some(ours) = headers
            .iter()
            .rposition(|(name, _)| *name == CACHE_STATUS)
            .filter(|_| stored.reports_status)
        {
            headers.remove(ours);
        }
        let packed: Packed = (
            stored.status.as_u16(),
            headers,
            Raw::new(&stored.content.body),
            stored.trailers.as_deref().map(fields),
            millis(stored.age_when_stored),
            stored.is_head_only,
            stored.tags.clone().map(|tags| tags.0),
            if let Some(Share::For(lifetime)) = stored.share {
                Some(millis(lifetime))
            } else {
                None
            },
        );
        pack(&(packed, stored.is_for_anyone, stored.has_inner_lifetimes, stored.is_private))
    }

    /// Version 1 has the first of the four parts alone.
    fn decode_value(&self, _: &Arc<[u8]>, bytes: &[u8], age: Duration) -> Option<(Stored, usize)> {
        let unpacked = rmp_serde::from_slice(bytes)
            .or_else(|_| rmp_serde::from_slice(bytes).map(|it| (it, false, false, false)));
        let (packed, is_for_anyone, has_inner_lifetimes, is_private): (Packed, bool, bool, bool) =
            unpacked.ok()?;
        let (status, headers, body, trailers, age_when_stored, is_head_only, tags, lifetime) =
            packed;
        let age = Duration::from_millis(age_when_stored).saturating_add(age);
        let mut stored = Stored::new(
            &head(status, headers)?.into_parts().0,
            &[],
            self.rules.reporting.header,
            D::IS_DATED.then_some(age),
        );
        (stored.is_for_anyone, stored.has_inner_lifetimes) = (is_for_anyone, has_inner_lifetimes);
        stored.is_private = is_private;
        stored.content.body = Bytes::copy_from_slice(body);
        if let Some(trailers) = trailers {
            stored.set_trailers(&header_map(trailers)?, &[]);
        }
        stored.age_when_stored = age;
        (stored.is_head_only, stored.tags, stored.share) =
            (is_head_only, tags.map(Tags), lifetime.map(Duration::from_millis).map(Share::For));
        let heap_size = stored.heap_size();
        Some((stored, heap_size))
    }

    fn encode_variant_rule(vary: &Vary) -> Vec<u8> {
        vary.names().map(HeaderName::as_str).collect::<Vec<_>>().join(",").into_bytes()
    }

    fn decode_variant_rule(bytes: &[u8]) -> Option<Vary> {
        Vary::of(&HeaderMap::from_iter([(VARY, HeaderValue::from_bytes(bytes).ok()?)])).ok()?
    }

    /// An error cannot travel, so it is sent as nothing.
    fn encode_failure(failure: &Failure) -> Vec<u8> {
        if failure.error.is_some() {
            return Vec::new();
        }
        pack(&(failure.summary.status().as_u16(), fields(failure.summary.headers())))
            .unwrap_or_default()
    }

    fn decode_failure(bytes: &[u8], age: Duration) -> Option<Failure> {
        if bytes.is_empty() {
            return Some(Failure::of_error::<D>(Some(Error::on_another_node())));
        }
        let (status, headers) = rmp_serde::from_slice(bytes).ok()?;
        let mut failure = Failure::bare::<D>(head(status, headers)?);
        failure.retry_after = failure.retry_after.map(|wait| wait.saturating_sub(age));
        Some(failure)
    }
}

fn fields(headers: &HeaderMap) -> Fields<'_> {
    headers.iter().map(|(name, value)| (name.as_str(), Raw::new(value.as_bytes()))).collect()
}

fn header_map(fields: Fields) -> Option<HeaderMap> {
    (fields.len() <= super::MOST_HEADERS).then_some(())?;
    let parse = |(name, value): (&str, &Raw)| {
        Some((name.parse::<HeaderName>().ok()?, HeaderValue::from_bytes(value).ok()?))
    };
    fields.into_iter().map(parse).collect()
}

fn head(status: u16, headers: Fields) -> Option<Response<()>> {
    let mut head = Response::new(());
    *head.status_mut() = StatusCode::from_u16(status).ok()?;
    *head.headers_mut() = header_map(headers)?;
    Some(head)
}
