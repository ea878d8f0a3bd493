//! Moves a body from the origin to its readers' backlog, as fast as they and memory allow.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http_body::Body;
use tokio::time::{Instant, Sleep, sleep};
use tower::BoxError;

use super::backlog::{Backlog, Role, SharedBacklog};
use super::source::{Ending, Source};
use super::{Buffer, Collected, Seat, Whole};
use crate::Reason;
use crate::memory::Charge;
use crate::origin::{BodyPermit, STALL};

/// A body that is not kept is read this far beyond its slowest reader, if nobody asks for more.
const READ_AHEAD: usize = 1 << 20;

/// A crowd's bulk is handed out in batches of this size, since each wake costs every reader a write.
const BATCH: usize = 256 << 10;
/// A batch waits this long at most.
const BATCH_DELAY: Duration = Duration::from_millis(1);
/// Fewer readers, or fewer bytes, are not worth the wait.
const LEAST_BATCHED: (usize, usize) = (8, 16 << 10);

type TrailerFilter = Box<dyn Fn(&HeaderMap) -> HeaderMap + Send>;

/// Why a pump is not moving, and since when.
#[derive(Clone, Copy)]
pub(crate) enum Waiting {
    No,
    ForOrigin(Instant),
    ForReaders(Instant),
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// All of the body is kept, for the store and for latecomers.
    Collect,
    /// It is too large to store, and its beginning is kept for latecomers alone.
    Gather,
    /// Only what a reader has yet to read is kept.
    Relay,
}

/// Dropping it ends the body for its readers, with an error unless all of it had come.
pub(crate) struct Pump<B> {
    source: Source<B>,
    backlog: Arc<SharedBacklog>,
    /// A chunk that the readers do not have yet.
    newest: Option<Bytes>,
    mode: Mode,
    /// The most that is kept, and that the fastest reader may be ahead of the slowest.
    limit: usize,
    budget: Charge,
    waiting: Waiting,
    batch_timer: Option<Pin<Box<Sleep>>>,
    shared_trailers: TrailerFilter,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Pump<B> {
    /// Takes over from `buffer`. Followers get what `shared_trailers` leaves of the trailers.
    pub fn new(buffer: Buffer<B>, shared_trailers: TrailerFilter) -> Self {
        let mode = if buffer.may_fit() { Mode::Collect } else { Mode::Gather };
        let Buffer { source, chunks, limit, charge } = buffer;
        let (budget, backlog) = (charge.another(), Arc::new(SharedBacklog::new(charge)));
        backlog.with(|backlog| chunks.into_iter().for_each(|chunk| backlog.push(chunk)));
        let (limit, waiting) = (limit as usize, Waiting::No);
        Self {
            source,
            backlog,
            newest: None,
            mode,
            limit,
            budget,
            waiting,
            batch_timer: None,
            shared_trailers,
        }
    }

    pub fn seat(&self) -> Seat {
        Seat::new(&self.backlog, self.source.announced, Role::Seat)
    }

    pub fn has_readers(&self) -> bool {
        self.backlog.with(|it| it.readers > 0)
    }

    /// Whether a reader has given up on the chunk that is awaited.
    pub fn is_deserted(&self) -> bool {
        self.backlog.with(|it| it.is_deserted)
    }

    pub fn waiting(&self) -> Waiting {
        self.waiting
    }

    pub fn keep_permit(&mut self, permit: BodyPermit) {
        permit.note_poll(matches!(self.waiting, Waiting::ForOrigin(_)));
        self.source.permit = (!self.source.has_ended()).then_some(permit);
    }

    /// Reads until the body is whole, or cannot be kept. The readers see its end only when the pump is
    /// dropped, so whatever they do next finds the store up to date.
    pub async fn collect(&mut self) -> Collected {
        match poll_fn(|cx| self.poll_read(cx)).await {
            Err(reason) => Collected::Overflow(reason),
            Ok(()) if self.source.is_broken() => Collected::Broken,
            Ok(()) => {
                let mut chunks = self.backlog.with(|it| it.copy_chunks());
                chunks.extend(self.newest.take());
                let whole = Whole::of(&mut chunks, self.source.trailers(), &self.budget);
                self.backlog.with(|it| it.set_whole(&whole));
                Collected::Whole(whole)
            }
        }
    }

    /// Passes the rest of the body on, for as long as it has a reader.
    ///
    /// The slowest readers set the pace. They are cut if they keep another waiting for `STALL` in all
    /// without getting through half of the read-ahead.
    /// The followers are cut if the origin is silent for `patience`.
    pub async fn relay(mut self, patience: Duration) {
        self.mode = Mode::Relay;
        self.backlog.with(Backlog::stop_keeping);
        let stride = (self.read_ahead() as u64 / 2).max(1);
        let (mut goal, mut left, mut held_back_since) = (0, STALL, None::<Instant>);
        let (mut timer, mut watchdog) = (pin!(sleep(STALL)), pin!(sleep(Duration::ZERO)));
        poll_fn(|cx| {
            loop {
                left = left.saturating_sub(
                    held_back_since.take().map_or(Duration::ZERO, |it| it.elapsed()),
                );
                if self.poll_read(cx).is_ready() {
                    return Poll::Ready(());
                }
                while let Waiting::ForOrigin(since) = self.waiting
                    && watchdog.as_mut().poll(cx).is_ready()
                {
                    match patience.checked_sub(since.elapsed()).filter(|it| !it.is_zero()) {
                        Some(left) => watchdog.set(sleep(left)),
                        None => {
                            self.backlog.with(Backlog::cut_followers);
                            break;
                        }
                    }
                }
                let (has_cursors, is_wanted) = self.backlog.with(|backlog| {
                    if backlog.start < goal && left.is_zero() {
                        // Others that have stalled go now too, or each would cost the same wait.
                        backlog.cut_stalled(goal, STALL - STALL / 10);
                    }
                    if backlog.start >= goal || left.is_zero() {
                        (goal, left) = (backlog.start + stride, STALL);
                    }
                    (backlog.has_cursors(), backlog.is_wanted())
                });
                if !has_cursors {
                    return Poll::Ready(());
                } else if !is_wanted || !matches!(self.waiting, Waiting::ForReaders(_)) {
                    return Poll::Pending;
                }
                // The timer is only ever early, so it need not be set for every chunk.
                let now = *held_back_since.insert(Instant::now());
                if timer.is_elapsed() {
                    timer.as_mut().reset(now + left);
                }
                ready!(timer.as_mut().poll(cx));
            }
        })
        .await;
    }

    /// Resolves when the body has ended, or with the reason why it can be kept no longer.
    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Reason>> {
        let polled = self.poll_source(cx);
        let may_grow = polled.is_pending() && matches!(self.waiting, Waiting::ForOrigin(_));
        let (readers, bytes) = self.backlog.with(|it| (it.readers, it.unannounced));
        if may_grow && readers >= LEAST_BATCHED.0 && (LEAST_BATCHED.1..BATCH).contains(&bytes) {
            let timer = self.batch_timer.get_or_insert_with(|| Box::pin(sleep(BATCH_DELAY)));
            ready!(timer.as_mut().poll(cx));
        }
        self.batch_timer = None;
        if bytes > 0 {
            self.backlog.with(Backlog::wake_readers);
        }
        polled
    }

    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Reason>> {
        loop {
            let (is_kept, has_all_data) = (self.mode != Mode::Relay, self.source.has_all_data());
            if is_kept && self.source.length > self.limit as u64 {
                return Poll::Ready(Err(Reason::TooLarge));
            } else if is_kept && !self.backlog.with(|it| it.charge.has_room()) {
                return Poll::Ready(Err(Reason::OutOfMemory));
            } else if self.source.has_ended() {
                return Poll::Ready(Ok(()));
            }
            if !has_all_data {
                let newest = self.newest.take();
                let may_read = self.backlog.with(|backlog| {
                    newest.into_iter().for_each(|chunk| backlog.push(chunk));
                    if backlog.unannounced >= if backlog.charge.is_ample() { BATCH } else { 1 } {
                        backlog.wake_readers();
                    }
                    backlog.pump = Some(cx.waker().clone());
                    self.may_read(backlog)
                });
                self.budget.make_room();
                match self.waiting {
                    _ if may_read => {}
                    Waiting::ForOrigin(_) => {}
                    Waiting::ForReaders(_) => return Poll::Pending,
                    Waiting::No => {
                        self.waiting = Waiting::ForReaders(Instant::now());
                        return Poll::Pending;
                    }
                }
            }
            let polled = self.source.poll_chunk(cx);
            if !matches!(polled, Poll::Ready(None)) {
                self.publish();
            }
            (self.newest, self.waiting) = match (polled, self.waiting) {
                (Poll::Ready(chunk), _) => (chunk.or(self.newest.take()), Waiting::No),
                (Poll::Pending, Waiting::ForOrigin(_)) => return Poll::Pending,
                (Poll::Pending, _) => {
                    self.waiting = Waiting::ForOrigin(Instant::now());
                    return Poll::Pending;
                }
            };
        }
    }

    /// When memory is short, only a reader that asks for more makes the origin send it.
    fn may_read(&self, backlog: &Backlog) -> bool {
        let (is_wanted, is_ample) = (backlog.is_wanted(), backlog.charge.is_ample());
        match self.mode {
            Mode::Collect => is_wanted || is_ample || backlog.readers == 0,
            Mode::Gather => is_wanted,
            Mode::Relay if is_wanted => {
                backlog.is_empty() || (backlog.weight < self.limit && backlog.charge.has_room())
            }
            Mode::Relay => is_ample && backlog.has_cursors() && backlog.weight < self.read_ahead(),
        }
    }

    fn read_ahead(&self) -> usize {
        READ_AHEAD.min(self.limit)
    }
}

impl<B> Pump<B> {
    fn publish(&mut self) {
        self.newest.take().into_iter().for_each(|chunk| self.backlog.with(|it| it.push(chunk)));
    }
}

impl<B> Drop for Pump<B> {
    fn drop(&mut self) {
        self.publish();
        let shared_trailers = self.source.trailers().map(&self.shared_trailers);
        let ending = match self.source.has_ended() {
            true => std::mem::replace(&mut self.source.ending, Ending::Done),
            false => Ending::Error("the shared call was dropped before its body ended".into()),
        };
        self.backlog.with(|backlog| {
            backlog.shared_trailers = shared_trailers;
            backlog.end(ending);
        });
        self.budget.make_room();
    }
}
