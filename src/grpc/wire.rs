//! The parts of gRPC's HTTP/2 mapping that the guard reads and writes.

use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use tonic::{Code, Status};

pub(super) const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
pub(super) const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

/// gRPC-Web is not: it carries its status inside the body.
pub(super) fn is_grpc(headers: &HeaderMap) -> bool {
    let rest = headers
        .get(CONTENT_TYPE)
        .and_then(|value| value.as_bytes().strip_prefix(b"application/grpc"));
    matches!(rest, Some([] | [b'+' | b';', ..]))
}

pub(super) fn code(headers: &HeaderMap) -> Option<Code> {
    headers.get(Status::GRPC_STATUS).map(|value| Code::from_bytes(value.as_bytes()))
}

pub(super) fn trailers_only(code: Code, message: &str) -> Response<()> {
    let mut response = Status::new(code, message).into_http();
    // tonic leaves the status there for its own middleware.
    response.extensions_mut().clear();
    response
}

/// The caller's `grpc-timeout`: up to eight digits and a unit. tonic's parser is private.
pub(super) fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(TIMEOUT)?.to_str().ok().filter(|text| text.len() <= 9)?;
    let (number, unit) = text.split_at(text.len().checked_sub(1)?);
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * number.parse().ok()?)
}

/// A time that does not fit eight digits of seconds is no deadline, and is left out.
pub(super) fn set_timeout(headers: &mut HeaderMap, timeout: Duration) {
    let text = [(timeout.as_millis(), 'm'), (timeout.as_secs().into(), 'S')]
        .into_iter()
        .find(|(number, _)| *number < 100_000_000);
    headers.extend(text.and_then(|(number, unit)| {
        Some((TIMEOUT, HeaderValue::try_from(format!("{number}{unit}")).ok()?))
    }));
}

#[derive(Clone, Copy)]
pub(super) struct Message<'a> {
    pub is_compressed: bool,
    pub bytes: &'a [u8],
}

/// An uncompressed message as it travels.
pub(super) fn frame(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

/// Whether a body that begins with `chunks` goes on past its first message.
pub(super) fn has_second_message(chunks: &[Bytes]) -> bool {
    let first =
        chunks.iter().flatten().take(5).skip(1).fold(0, |sum, &byte| sum << 8 | u64::from(byte));
    chunks.iter().map(|chunk| chunk.len() as u64).sum::<u64>() > 5 + first
}

/// The message in `body`, if there is exactly one.
pub(super) fn only_message(body: &[u8]) -> Option<Message<'_>> {
    let (&[flag, length @ ..], bytes) = body.split_first_chunk::<5>()?;
    (u32::from_be_bytes(length) as usize == bytes.len())
        .then_some(Message { is_compressed: flag != 0, bytes })
}
