//! One caller's way through a body that others read too.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use http_body::{Frame, SizeHint};

use super::backlog::{Backlog, CursorId, Next, Role, SharedBacklog};
use super::source::Ending;
use super::{GuardBody, Kind, Polled};
use crate::engine::LeaderGuard;
use crate::origin::STALL;

/// Holds the beginning of a body for those who have yet to start on it.
pub(crate) struct Seat {
    backlog: Arc<SharedBacklog>,
    id: CursorId,
    announced: Option<u64>,
}

impl Seat {
    pub(super) fn new(backlog: &Arc<SharedBacklog>, announced: Option<u64>, role: Role) -> Self {
        Self { id: backlog.with(|it| it.join(role)), backlog: backlog.clone(), announced }
    }

    /// The body from its beginning. Only the call's leader gets all its trailers, and its panic.
    pub fn read<B>(&self, call: LeaderGuard, is_leader: bool) -> GuardBody<B> {
        let seat = Self::new(
            &self.backlog,
            self.announced,
            if is_leader { Role::Leader } else { Role::Follower },
        );
        let reader = Reader { seat, is_leader, has_ended: false, has_begun: false, call };
        GuardBody { kind: Kind::Shared { reader: Box::new(reader) } }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.backlog.with(|it| it.leave(self.id));
    }
}

pub(super) struct Reader {
    /// It moves on as the reader does, and what it announces is what is left.
    seat: Seat,
    is_leader: bool,
    has_ended: bool,
    has_begun: bool,
    call: LeaderGuard,
}

impl Reader {
    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        if self.has_ended {
            return Poll::Ready(None);
        }
        if !std::mem::replace(&mut self.has_begun, true) {
            self.call.note_read();
        }
        let Seat { backlog, id, announced } = &mut self.seat;
        let polled = backlog.with(|backlog| match backlog.next(*id) {
            Next::Chunk(data) => Poll::Ready(Ok(data)),
            Next::Cut if backlog.has_hung && !self.is_leader => Poll::Ready(Err(Ending::Error(
                "the shared body has been silent for longer than `fill_timeout`".into(),
            ))),
            Next::Cut => Poll::Ready(Err(Ending::Error(Box::new(Cut)))),
            Next::Nothing if backlog.ending.is_some() => {
                Poll::Ready(Err(own_ending(backlog, self.is_leader)))
            }
            Next::Nothing => {
                backlog.wait(*id, cx.waker());
                Poll::Pending
            }
        });
        polled.map(|next| match next {
            Ok(data) => {
                *announced = announced.map(|left| left.saturating_sub(data.len() as u64));
                Some(Ok(Frame::data(data)))
            }
            Err(mut ending) => {
                self.has_ended = true;
                ending.take()
            }
        })
    }

    pub fn is_end_stream(&self) -> bool {
        let Seat { backlog, id, .. } = &self.seat;
        self.has_ended
            || backlog.with(|it| matches!(it.ending, Some(Ending::Done)) && it.is_at_end(*id))
    }

    pub fn size_hint(&self) -> SizeHint {
        self.seat.announced.map_or_else(SizeHint::default, SizeHint::with_exact)
    }

    pub fn whole_length(&self) -> Option<u64> {
        self.seat.backlog.with(|it| it.whole_length())
    }
}

/// One reader's copy of the ending.
fn own_ending(backlog: &mut Backlog, is_leader: bool) -> Ending {
    let panicked = || Ending::Error("the shared body panicked".into());
    match &mut backlog.ending {
        None | Some(Ending::Done) => Ending::Done,
        Some(Ending::Trailers(trailers)) if is_leader => Ending::Trailers(trailers.clone()),
        Some(Ending::Trailers(_)) => {
            Ending::Trailers(backlog.shared_trailers.clone().unwrap_or_default())
        }
        Some(panic @ Ending::Panic(_)) if is_leader => std::mem::replace(panic, panicked()),
        Some(Ending::Panic(_)) => panicked(),
        // A reader that is alone gets the error as it came, so that it can tell its type.
        Some(Ending::Error(error)) if backlog.readers == 1 && !error.is::<Broken>() => {
            let copy = error.to_string().into();
            Ending::Error(std::mem::replace(error, copy))
        }
        Some(Ending::Error(error)) => {
            let shared = error.downcast_ref().cloned();
            let shared =
                shared.unwrap_or_else(|| Broken(std::mem::replace(error, "".into()).into()));
            *error = Box::new(shared.clone());
            Ending::Error(Box::new(shared))
        }
    }
}

/// The error of a body that several were reading.
#[derive(Clone, Debug)]
struct Broken(Arc<dyn Error + Send + Sync>);

impl fmt::Display for Broken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the shared body broke")
    }
}

impl Error for Broken {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.0)
    }
}

#[derive(Debug)]
struct Cut;

impl fmt::Display for Cut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "this reader stalled, and kept the others of a shared body waiting for {STALL:?}")
    }
}

impl Error for Cut {}
