//! A response whose body is not there at once: when it is handed out, who may still join it, and for
//! how long it is collected.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http::response::Parts;
use http_body::Body;
use tokio::time::{Instant, timeout, timeout_at};
use tower::BoxError;

use super::ResponseCollector;
use crate::engine::{Extent, Verdict};
use crate::http::Http;
use crate::http::body::{Buffer, Collected, Pump, Seat, Waiting};
use crate::http::dialect::Dialect;
use crate::http::response::{Sharing, shareable_fields};
use crate::origin::STALL;
use crate::protocol::Protocol;
use crate::{CacheStatus, Reason};

/// A body that is silent for this long may have hung.
const PAUSE: Duration = Duration::from_millis(500);
/// How often a body's progress is looked at.
const TICK: Duration = Duration::from_millis(100);

/// What has been said of a body so far.
#[derive(Default)]
struct Reported {
    is_closed: bool,
    has_faltered: bool,
    has_hung: bool,
    has_let_go: bool,
}

/// A leader that has not had its response yet.
type Leader = Option<(Parts, Arc<Seat>)>;

impl<D: Dialect, B, R> ResponseCollector<'_, D, B, R>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    pub(super) async fn receive_slowly(
        mut self,
        head: Parts,
        sharing: Sharing,
        mut buffer: Buffer<B>,
    ) {
        let (began, mut reported) = (Instant::now(), Reported::default());
        self.call.begin_receiving();
        match self.hold_back(&mut buffer, &mut reported).await {
            Collected::Overflow(_) if !self.is_failure => {}
            collected => return self.finish(head, sharing, buffer, collected, began.elapsed()),
        }
        let has_length = buffer.has_length();
        let extent = match (buffer.may_fit(), has_length) {
            (false, _) => Extent::TooLarge,
            (true, true) => Extent::Fits,
            (true, false) => Extent::Unknown,
        };
        let private = sharing.private_headers.clone();
        let mut pump = Pump::new(buffer, Box::new(move |it| shareable_fields(it, &private)));
        let (stored, seat) = (self.stored(&head, &sharing), Arc::new(pump.seat()));
        let mut offered = self.stored(&head, &sharing);
        (offered.arriving, offered.age_when_stored) = (Some(seat.clone()), sharing.age);
        self.call.offer(offered, sharing.tags.clone(), self.variant.clone(), extent);

        let mut leader = Some((head, seat));
        match extent {
            Extent::TooLarge => self.release(&mut leader, Reason::TooLarge),
            // A range is cut from the whole once its length is known, and warming reads no body.
            Extent::Unknown if self.own_request.is_some() => {}
            _ if self.is_warming => {}
            _ => self.reply_with_reader(&mut leader, self.called(false), reported.has_faltered),
        }
        let verdict = loop {
            if let Some(verdict) = self.review(&mut pump, extent, began.elapsed(), &mut reported) {
                break verdict;
            }
            if reported.is_closed && self.own_request.is_some() {
                self.release(&mut leader, Reason::Stream);
            }
            let until_stream = self.rules().stream_after.checked_sub(began.elapsed());
            let tick = until_stream.filter(|it| !it.is_zero()).map_or(TICK, |it| it.min(TICK));
            match timeout(tick, pump.collect()).await {
                Ok(Collected::Overflow(reason)) => break self.unkept(extent, reason),
                Ok(collected) => {
                    let status =
                        self.settle(self.complete(stored, sharing, collected, began.elapsed()));
                    return self.reply_with_reader(&mut leader, status, self.is_failure);
                }
                Err(_) => {}
            }
        };
        self.hand_permit_to(&mut pump);
        let reason = if let Verdict::Unkept(reason, _) = verdict { reason } else { Reason::Stream };
        // A feed may be quiet for good, but not a body that has a length, or that has had an end.
        let is_due = has_length || self.call.previous().is_some() || self.call.is_answered();
        let patience =
            if is_due { self.call.context().settings.fill_timeout } else { Duration::MAX };
        self.settle(verdict);
        self.release(&mut leader, reason);
        self.call.sequel = Some(Box::pin(pump.relay(patience)));
    }

    /// Keeps the head from everyone for a moment, where the body's end could change what they get: a
    /// failure is shared only whole, and a stale entry can stand in only until a head has gone out.
    async fn hold_back(&mut self, buffer: &mut Buffer<B>, reported: &mut Reported) -> Collected {
        let (began, has_fallback) = (Instant::now(), self.call.has_fallback());
        loop {
            let dialect = &self.call.context().protocol.dialect;
            let longest = match () {
                () if self.is_failure => PAUSE,
                () if has_fallback => 2 * PAUSE,
                () if dialect.is_status_near(&self.request.head, buffer.chunks()) => PAUSE,
                () => return Collected::Overflow(Reason::Stream),
            };
            let (length, silent_at) = (buffer.length(), Instant::now() + PAUSE);
            let progress = poll_fn(|cx| match buffer.poll_read_ahead(cx) {
                Poll::Pending if buffer.length() > length => Poll::Ready(None),
                polled => polled.map(Some),
            });
            match timeout_at(silent_at.min(began + longest), progress).await {
                Ok(Some(collected)) => return collected,
                Ok(None) if began.elapsed() < longest => {}
                _ => {
                    if has_fallback && !self.is_failure && Instant::now() >= silent_at {
                        self.falter(reported);
                    }
                    return Collected::Overflow(Reason::Stream);
                }
            }
        }
    }

    /// Tells the flight what the body's progress means. Gives a verdict if it is to be collected no longer.
    fn review(
        &mut self,
        pump: &mut Pump<B>,
        extent: Extent,
        age: Duration,
        reported: &mut Reported,
    ) -> Option<Verdict<Http<D>>> {
        let (stream_after, has_readers) = (self.rules().stream_after, pump.has_readers());
        let is_overdue = age >= self.call.context().settings.fill_timeout;
        let silence = match pump.waiting() {
            Waiting::No => Duration::ZERO,
            Waiting::ForOrigin(since) => since.elapsed(),
            Waiting::ForReaders(since) if is_overdue || since.elapsed() >= STALL => {
                return Some(self.unkept(extent, Reason::OutOfMemory));
            }
            Waiting::ForReaders(_) => {
                self.hand_permit_to(pump);
                Duration::ZERO
            }
        };
        if extent != Extent::Fits
            && age >= self.rules().patience
            && !std::mem::replace(&mut reported.has_let_go, true)
        {
            self.call.let_other_nodes_go();
        }
        if silence >= PAUSE && self.call.has_fallback() {
            self.falter(reported);
        }
        // A pause that callers give up on is a hang sooner. The time doubles, so that few calls are open.
        let soonest = PAUSE.saturating_mul(2u32.saturating_pow(self.call.late_calls()));
        let has_hung =
            silence >= stream_after.max(PAUSE) || (silence >= soonest && pump.is_deserted());
        if !reported.is_closed
            && (is_overdue
                || (age >= stream_after && (extent == Extent::Unknown || !self.call.is_listed())))
        {
            reported.is_closed = true;
            self.hand_permit_to(pump);
            self.call.close_offer();
        }
        if has_hung && !std::mem::replace(&mut reported.has_hung, true) {
            self.call.report_hang();
        }
        let is_joinable = !reported.is_closed && !reported.has_hung;
        let is_needless =
            !is_joinable && (!self.call.is_listed() || (!has_readers && self.call.is_in_the_way()));
        match extent {
            _ if is_overdue && has_hung && (extent == Extent::Fits || self.call.has_fallback()) => {
                Some(Verdict::Failed(Http::<D>::lost()))
            }
            Extent::TooLarge
                if age >= stream_after || !(has_readers || self.call.has_waiters()) =>
            {
                Some(self.unkept(extent, Reason::TooLarge))
            }
            _ if is_needless || (is_overdue && extent != Extent::Fits) => {
                Some(self.unkept(extent, Reason::Stream))
            }
            _ => None,
        }
    }

    fn unkept(&self, extent: Extent, reason: Reason) -> Verdict<Http<D>> {
        let reason = if extent == Extent::TooLarge { Reason::TooLarge } else { reason };
        Verdict::Unkept(reason, self.variant.clone())
    }

    fn falter(&self, reported: &mut Reported) {
        if !std::mem::replace(&mut reported.has_faltered, true) {
            self.call.falter();
        }
    }

    fn hand_permit_to(&mut self, pump: &mut Pump<B>) {
        self.call.permit_for_body().into_iter().for_each(|permit| pump.keep_permit(permit));
    }

    /// Answers the leader of a body that will not be whole soon. One that wants a range asks for that.
    fn release(&mut self, leader: &mut Leader, reason: Reason) {
        self.own_request.take().into_iter().for_each(|request| self.call.hand_back(request));
        self.reply_with_reader(leader, CacheStatus::NotShared(reason), false);
    }

    fn reply_with_reader(&mut self, leader: &mut Leader, status: CacheStatus, prefers_stale: bool) {
        if let Some((head, seat)) = leader.take().filter(|_| self.call.has_leader()) {
            let body = seat.read(self.call.leader_guard(), true);
            self.reply(Response::from_parts(head, body), status, prefers_stale);
        }
    }
}
