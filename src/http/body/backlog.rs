//! The chunks of one body that lie between its origin and its readers, and each reader's place.
//!
//! ```text
//!          start                                    end
//!  dropped   |  chunk  |  chunk  |  chunk  |  chunk  |  <- pump
//!            ^ the slowest       ^ a reader          ^ hungry readers
//! ```
//!
//! While the body is kept, no chunk is dropped, so a newcomer can start from the beginning.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::task::Waker;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::source::Ending;
use super::{PER_CHUNK, Whole};
use crate::memory::Charge;
use crate::sync::lock;

/// A smaller chunk is copied, since it may be a sliver of a read buffer that it would pin.
const LEAST_UNCOPIED: usize = 4 << 10;
/// A larger chunk is handed out in pieces, so that it is charged until its readers are nearly through.
const LARGEST_PIECE: usize = 256 << 10;

pub(super) type CursorId = u64;

pub(super) struct SharedBacklog(Mutex<Backlog>);

pub(super) struct Backlog {
    chunks: VecDeque<Chunk>,
    /// The number of the first of `chunks`.
    first: u64,
    /// The offset of the first of `chunks` in the body.
    pub start: u64,
    pub weight: usize,
    pub charge: Charge,
    is_kept: bool,
    /// It takes the place of the chunks once all have come, if the body was kept.
    whole: Option<Bytes>,
    /// It is set once the pump has gone.
    pub ending: Option<Ending>,
    /// As much of the trailers as followers may see.
    pub shared_trailers: Option<HeaderMap>,
    /// A cursor that is missing has been cut.
    cursors: HashMap<CursorId, Cursor, ahash::RandomState>,
    last_id: CursorId,
    /// How many of the cursors are not seats.
    pub readers: usize,
    /// The readers that are at the end, and waiting.
    hungry: HashMap<CursorId, Waker, ahash::RandomState>,
    /// Whether a hungry reader has given up since the last chunk came.
    pub is_deserted: bool,
    /// Whether the followers have been cut for the origin's silence.
    pub has_hung: bool,
    pub pump: Option<Waker>,
    /// The bytes that have come since the hungry readers were last woken.
    pub unannounced: usize,
    to_wake: SmallVec<[Waker; 2]>,
}

struct Chunk {
    data: Bytes,
    weight: usize,
    unread_by: usize,
}

struct Cursor {
    /// The number of its next chunk.
    chunk: u64,
    offset: u64,
    moved_at: Instant,
    role: Role,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// It is not read from, and only holds a place.
    Seat,
    Leader,
    Follower,
}

pub(super) enum Next {
    Chunk(Bytes),
    /// The reader has had all that there is so far.
    Nothing,
    Cut,
}

impl SharedBacklog {
    pub fn new(charge: Charge) -> Self {
        let (cursors, hungry) = (HashMap::with_hasher(hasher()), HashMap::with_hasher(hasher()));
        Self(Mutex::new(Backlog {
            chunks: VecDeque::new(),
            first: 0,
            start: 0,
            weight: 0,
            charge,
            is_kept: true,
            whole: None,
            ending: None,
            shared_trailers: None,
            cursors,
            last_id: 0,
            readers: 0,
            hungry,
            is_deserted: false,
            has_hung: false,
            pump: None,
            unannounced: 0,
            to_wake: SmallVec::new(),
        }))
    }

    /// Runs `change` under the lock, and then wakes whom it concerns.
    pub fn with<T>(&self, change: impl FnOnce(&mut Backlog) -> T) -> T {
        let mut backlog = lock(&self.0);
        let (result, to_wake) = (change(&mut backlog), std::mem::take(&mut backlog.to_wake));
        drop(backlog);
        to_wake.into_iter().for_each(Waker::wake);
        result
    }
}

/// Ids are ours, so no client can choose ones that collide.
fn hasher() -> ahash::RandomState {
    ahash::RandomState::with_seeds(0, 0, 0, 0)
}

/// The readers' side.
impl Backlog {
    /// A cursor at the beginning. If that has been dropped, the cursor is as one that has been cut.
    pub fn join(&mut self, role: Role) -> CursorId {
        self.last_id += 1;
        if self.first == 0 {
            self.chunks.iter_mut().for_each(|chunk| chunk.unread_by += 1);
            let cursor = Cursor { chunk: 0, offset: 0, moved_at: Instant::now(), role };
            self.cursors.insert(self.last_id, cursor);
            self.readers += usize::from(role != Role::Seat);
        }
        self.last_id
    }

    pub fn leave(&mut self, id: CursorId) {
        let Some(cursor) = self.cursors.remove(&id) else { return };
        let read = (cursor.chunk - self.first) as usize;
        self.chunks.iter_mut().skip(read).for_each(|chunk| chunk.unread_by -= 1);
        self.readers -= usize::from(cursor.role != Role::Seat);
        self.is_deserted |= self.hungry.remove(&id).is_some();
        self.trim();
        self.to_wake.extend(self.pump.take());
    }

    pub fn next(&mut self, id: CursorId) -> Next {
        let Some(cursor) = self.cursors.get_mut(&id) else { return Next::Cut };
        let data = match (&self.whole, self.chunks.get_mut((cursor.chunk - self.first) as usize)) {
            // The last bytes wait for the ending, so that a reader's next request finds the entry.
            (Some(whole), _) if self.ending.is_some() && cursor.offset < whole.len() as u64 => {
                whole.slice(cursor.offset as usize..)
            }
            (None, Some(chunk)) => {
                chunk.unread_by -= 1;
                chunk.data.clone()
            }
            _ => return Next::Nothing,
        };
        (cursor.chunk, cursor.moved_at) = (cursor.chunk + 1, Instant::now());
        cursor.offset += data.len() as u64;
        self.hungry.remove(&id);
        self.trim();
        Next::Chunk(data)
    }

    /// Has `waker` woken when there is more.
    pub fn wait(&mut self, id: CursorId, waker: &Waker) {
        self.hungry.insert(id, waker.clone());
        self.to_wake.extend(self.pump.take());
    }

    pub fn is_at_end(&self, id: CursorId) -> bool {
        self.cursors.get(&id).is_some_and(|cursor| match &self.whole {
            Some(whole) => cursor.offset == whole.len() as u64,
            None => cursor.chunk == self.first + self.chunks.len() as u64,
        })
    }

    pub fn whole_length(&self) -> Option<u64> {
        self.whole.as_ref().map(|whole| whole.len() as u64)
    }
}

/// The pump's side.
impl Backlog {
    /// Hungry readers sleep on until [`wake_readers`](Self::wake_readers).
    pub fn push(&mut self, data: Bytes) {
        self.unannounced += data.len();
        let mut data =
            if data.len() < LEAST_UNCOPIED { Bytes::copy_from_slice(&data) } else { data };
        let (weight, unread_by) = (data.len() + PER_CHUNK, self.cursors.len());
        // The last piece has all the weight, since it pins the others.
        while data.len() > LARGEST_PIECE {
            self.chunks.push_back(Chunk {
                data: data.split_to(LARGEST_PIECE),
                weight: 0,
                unread_by,
            });
        }
        self.chunks.push_back(Chunk { data, weight, unread_by });
        (self.weight, self.is_deserted) = (self.weight + weight, false);
        self.charge.set(self.weight);
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn has_cursors(&self) -> bool {
        !self.cursors.is_empty()
    }

    /// Whether a reader is waiting for the next chunk.
    pub fn is_wanted(&self) -> bool {
        !self.hungry.is_empty()
    }

    /// From now on a chunk is dropped when all have read it.
    pub fn stop_keeping(&mut self) {
        self.is_kept = false;
        self.trim();
    }

    /// The chunks of a body that was kept, for [`set_whole`](Self::set_whole) to replace.
    pub fn copy_chunks(&self) -> Vec<Bytes> {
        self.chunks.iter().map(|chunk| chunk.data.clone()).collect()
    }

    pub fn set_whole(&mut self, whole: &Whole) {
        (self.whole, self.chunks, self.weight) = (Some(whole.data.clone()), VecDeque::new(), 0);
        self.charge.set(0);
    }

    pub fn end(&mut self, ending: Ending) {
        self.ending = Some(ending);
        self.stop_keeping();
        self.wake_readers();
    }

    /// Cuts the cursors that have chunks to read, and are short of `offset` or have been `still` so long.
    pub fn cut_stalled(&mut self, offset: u64, still: Duration) {
        let is_stalled = |(id, cursor): &(&CursorId, &Cursor)| {
            !self.is_at_end(**id) && (cursor.offset < offset || cursor.moved_at.elapsed() >= still)
        };
        let stalled: Vec<_> = self.cursors.iter().filter(is_stalled).map(|(id, _)| *id).collect();
        stalled.into_iter().for_each(|id| self.leave(id));
    }

    /// Ends the body for all but the leader, whose own call it is.
    pub fn cut_followers(&mut self) {
        if std::mem::replace(&mut self.has_hung, true) {
            return;
        }
        self.wake_readers();
        let followers = self.cursors.iter().filter(|(_, it)| it.role != Role::Leader);
        Vec::from_iter(followers.map(|(id, _)| *id)).into_iter().for_each(|id| self.leave(id));
    }

    pub fn wake_readers(&mut self) {
        self.unannounced = 0;
        self.to_wake.extend(self.hungry.drain().map(|(_, waker)| waker));
    }

    fn trim(&mut self) {
        while let Some(chunk) = self.chunks.pop_front_if(|it| !self.is_kept && it.unread_by == 0) {
            (self.first, self.start) = (self.first + 1, self.start + chunk.data.len() as u64);
            self.weight -= chunk.weight;
            self.charge.set(self.weight);
            self.to_wake.extend(self.pump.take());
        }
    }
}
