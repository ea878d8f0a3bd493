//! Hands out permits within each lane's limit and a budget's caps, and queues the calls over them.

mod slot;

use std::collections::HashMap;
use std::hash::BuildHasherDefault;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_utils::CachePadded;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout};

pub(super) use self::slot::Slot;
use super::Quota;
use super::lane::{Allowed, Lane, Route};
use super::limit::Limit;
use super::queue::CallId;
use crate::sync::atomic::AtomicBool;
use crate::sync::{Mutex, MutexGuard, lock};

/// How far ahead of their even pace calls may go, which makes up for late timers.
const SLACK: Duration = Duration::from_millis(10);
/// One turn in this many goes to the call that has been wanted longest, so that no key starves.
const OLDEST_EVERY: u64 = 10;
const MOST_HEDGES: usize = 16;
/// Past this many lanes, the idle ones are forgotten.
const MOST_LANES: usize = 1024;
/// A dispatcher that is this late is on a runtime that has stopped, and another takes its place.
const DISPATCHER_GRACE: Duration = Duration::from_millis(100);

/// The limits that the user has set.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caps {
    pub max_concurrent: Option<usize>,
    pub per_second: Option<u32>,
    pub max_queue: usize,
    pub max_wait: Duration,
    pub count_bypassed: bool,
}

/// Names a lane, and holds what it takes to make it. Several guards may share one scheduler.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct LaneId {
    pub guard: u64,
    pub route: Route,
    pub is_adaptive: bool,
    pub max_wait: Duration,
}

pub(super) struct Scheduler {
    pub caps: Caps,
    quota: Option<Arc<dyn Quota>>,
    /// Whether there are no caps and every lane is open, so that a call needs no lock to begin.
    is_quiet: CachePadded<AtomicBool>,
    state: CachePadded<Mutex<State>>,
    /// Wakes the dispatcher.
    changed: Notify,
    crowded: Notify,
}

#[derive(Default)]
struct State {
    lanes: HashMap<LaneId, Lane<oneshot::Sender<Slot>>, BuildHasherDefault<ahash::AHasher>>,
    /// The lanes that are full or have a queue.
    closed: Vec<LaneId>,
    running: usize,
    /// The calls among `running` that have yet to get their turn from the fleet.
    unconfirmed: usize,
    /// Each call moves this moment on by one `per_second` interval. The next call may start `SLACK`
    /// before it.
    paid_until: Option<Instant>,
    last_call: CallId,
    turns: u64,
    /// The number of the dispatcher that is on duty, and when it is next due to run.
    dispatcher: Option<(CallId, Option<Instant>)>,
}

impl Scheduler {
    pub fn new(caps: Caps, quota: Option<Arc<dyn Quota>>) -> Arc<Self> {
        let (state, changed, crowded) = Default::default();
        let is_quiet = AtomicBool::new(!caps.has_any()).into();
        Arc::new(Self { caps, quota, is_quiet, state, changed, crowded })
    }

    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.is_quiet.load(Relaxed)
    }

    /// A slot, if one is free and nobody is queued for it.
    pub fn try_acquire(self: &Arc<Self>, id: LaneId) -> Option<Slot> {
        let (mut state, now) = (lock(&self.state), Instant::now());
        let is_free = self.time_to_slot(&state, now).is_zero() && state.next_call(false).is_none();
        if is_free && self.lane(&mut state, id, now).is_open() {
            return Some(self.grant(&mut state, id, now));
        }
        drop(state);
        self.crowded.notify_waiters();
        None
    }

    /// A slot at once, which later calls pay for.
    pub fn overdraw(self: &Arc<Self>, id: LaneId) -> Slot {
        let mut slot = self.grant(&mut lock(&self.state), id, Instant::now());
        slot.is_nested = true;
        slot
    }

    /// Queues a call, unless the queue is full. The receiver fails if the call waits too long.
    pub fn enqueue(
        self: &Arc<Self>,
        id: LaneId,
        demand: usize,
    ) -> Option<(Place, oneshot::Receiver<Slot>)> {
        let (mut state, now) = (lock(&self.state), Instant::now());
        let queued: usize = state.closed.iter().map(|id| state.lanes[id].queue.wanted()).sum();
        (demand == 0 || queued < self.caps.max_queue).then_some(())?;
        state.last_call += 1;
        let (call, (sender, receiver)) = (state.last_call, oneshot::channel());
        let lane = self.lane(&mut state, id, now);
        let is_first = lane.queue.is_empty();
        lane.limit().filter(|_| is_first).into_iter().for_each(|limit| limit.note_queue(now));
        lane.queue.push(call, sender, demand);
        self.relist(&mut state, id);
        self.rouse(state, now, is_first);
        Some((Place { scheduler: self.clone(), lane: id, call }, receiver))
    }

    /// Waits for a queued call's slot. It also sees to it that some live runtime is dispatching.
    pub async fn wait(
        self: &Arc<Self>,
        id: LaneId,
        mut slot: oneshot::Receiver<Slot>,
    ) -> Option<Slot> {
        loop {
            match timeout(id.max_wait / 16 + SLACK, &mut slot).await {
                Ok(slot) => return slot.ok(),
                Err(_) => self.rouse(lock(&self.state), Instant::now(), false),
            }
        }
    }

    /// Resolves when a call of this lane is in another's way.
    pub async fn crowded(&self, id: LaneId) {
        let mut was_refused = false;
        loop {
            let refused = self.crowded.notified();
            {
                let state = lock(&self.state);
                let is_wanted = |id: &LaneId| was_refused || !state.lanes[id].queue.is_empty();
                let is_capped = self.is_capped(&state);
                if (is_capped && (was_refused || state.closed.iter().any(is_wanted)))
                    || (state.closed.contains(&id) && state.lanes[&id].is_full() && is_wanted(&id))
                {
                    return;
                }
            }
            refused.await;
            was_refused = true;
        }
    }

    pub fn late_after(&self, id: LaneId) -> Option<Duration> {
        lock(&self.state).lanes.get(&id)?.late_after()
    }

    /// The lowest limit among one guard's routes, which is that of a new route if it has none.
    pub fn lowest_limit(&self, guard: u64) -> usize {
        let mut state = lock(&self.state);
        let lanes = state.lanes.iter_mut().filter(|(id, _)| id.guard == guard);
        let lowest = lanes.filter_map(|(_, lane)| Some(lane.limit()?.get())).min();
        let lowest = lowest.unwrap_or_else(|| Limit::new(0, Instant::now()).get());
        lowest.min(self.caps.max_concurrent.unwrap_or(usize::MAX))
    }

    fn lane<'a>(
        &self,
        state: &'a mut State,
        id: LaneId,
        now: Instant,
    ) -> &'a mut Lane<oneshot::Sender<Slot>> {
        if !state.lanes.contains_key(&id) {
            if state.lanes.len() >= MOST_LANES {
                state.lanes.retain(|_, lane| lane.running > 0 || !lane.is_open());
            }
            let allowed = match id.route {
                Route::Named(_) if id.is_adaptive => {
                    let busy = state.lanes.values().filter(|lane| lane.running > 0).count();
                    Allowed::Adaptive(Box::new(Limit::new(busy, now)))
                }
                Route::Hedges => {
                    let half = self.caps.max_concurrent.map_or(MOST_HEDGES, |max| max / 2);
                    Allowed::Fixed(half.clamp(1, MOST_HEDGES))
                }
                Route::Named(_) | Route::Bypasses => Allowed::Fixed(usize::MAX),
            };
            state.lanes.insert(id, Lane::new(allowed, id.max_wait));
        }
        state.lanes.get_mut(&id).expect("it has just been made")
    }

    /// Brings `closed` and `is_quiet` up to date, after a change to one lane.
    fn relist(&self, state: &mut State, id: LaneId) {
        match (state.lanes[&id].is_open(), state.closed.iter().position(|it| *it == id)) {
            (true, Some(index)) => _ = state.closed.swap_remove(index),
            (false, None) => state.closed.push(id),
            _ => return,
        }
        self.is_quiet.store(state.closed.is_empty() && !self.caps.has_any(), Relaxed);
    }

    /// The time until the caps allow a call, or `Duration::MAX` if a running call must end first.
    fn time_to_slot(&self, state: &State, now: Instant) -> Duration {
        // Few calls wait for the fleet at once, so that the rest keep their order in the queue here.
        let most_unconfirmed = self.caps.per_second.map_or(16, |rate| 1 + rate as usize / 50);
        if self.is_capped(state) || state.unconfirmed >= most_unconfirmed {
            return Duration::MAX;
        }
        state.paid_until.map_or(Duration::ZERO, |until| until.duration_since(now + SLACK))
    }

    fn is_capped(&self, state: &State) -> bool {
        self.caps.max_concurrent.is_some_and(|max| state.running >= max)
    }

    fn grant(self: &Arc<Self>, state: &mut State, id: LaneId, now: Instant) -> Slot {
        state.running += 1;
        state.unconfirmed += usize::from(self.quota.is_some());
        if let Some(interval) = self.caps.interval() {
            state.paid_until = state.paid_until.max(Some(now)).map(|from| from + interval);
        }
        let sample = self.lane(state, id, now).begin(now);
        self.relist(state, id);
        Slot::new(self.clone(), id, sample, now)
    }

    /// Gives the free slots to queued calls.
    fn hand_out<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, State>,
        now: Instant,
    ) -> MutexGuard<'a, State> {
        while self.time_to_slot(&state, now).is_zero()
            && let Some((id, call)) =
                state.next_call((state.turns + 1).is_multiple_of(OLDEST_EVERY))
        {
            state.turns += 1;
            let queue = &mut self.lane(&mut state, id, now).queue;

            let sender = queue.remove(call);
            if queue.is_empty() {
                self.changed.notify_waiters();
            }
            self.relist(&mut state, id);
            if let Some(sender) = sender.filter(|sender| !sender.is_closed()) {
                let mut slot = self.grant(&mut state, id, now);
                slot.was_queued = true;
                // A slot that nobody takes is dropped, which takes the lock.
                drop(state);
                _ = sender.send(slot);
                state = lock(&self.state);
            }
        }
        state
    }

    /// Starts a dispatcher if there is none that works. Otherwise it wakes that one, if there is `news`.
    fn rouse(self: &Arc<Self>, mut state: MutexGuard<'_, State>, now: Instant, news: bool) {
        match state.dispatcher {
            Some((number, due)) if due.is_none_or(|due| now < due + DISPATCHER_GRACE) => {
                if news {
                    state.dispatcher = Some((number, Some(due.map_or(now, |due| due.min(now)))));
                    drop(state);
                    self.changed.notify_waiters();
                }
            }
            _ => {
                state.last_call += 1;
                let number = state.last_call;
                state.dispatcher = Some((number, Some(now)));
                drop(state);
                tokio::spawn(self.clone().dispatch(number));
            }
        }
    }

    /// Does what falls due with time, for as long as any call is queued: it paces calls, lets limits
    /// grow and sheds.
    async fn dispatch(self: Arc<Self>, number: CallId) {
        loop {
            let changed = self.changed.notified();
            let Some(pause) = self.dispatch_once(number) else { return };
            _ = timeout(pause, changed).await;
        }
    }

    /// Returns how long nothing will be due, or `None` if this dispatcher is to retire.
    fn dispatch_once(self: &Arc<Self>, number: CallId) -> Option<Duration> {
        let (mut state, now, mut pause) = (lock(&self.state), Instant::now(), Duration::MAX);
        state.dispatcher.filter(|(on_duty, _)| *on_duty == number)?;
        for id in state.closed.clone() {
            let lane = self.lane(&mut state, id, now);
            if !lane.queue.is_empty()
                && let Some(due) = lane.bear_silence(now)
            {
                pause = pause.min(due - now);
            }
        }
        state = self.hand_out(state, now);
        for id in state.closed.clone() {
            pause = pause.min(self.shed_from(self.lane(&mut state, id, now), now));
            self.relist(&mut state, id);
        }
        if state.next_call(false).is_some() {
            pause = pause.min(self.time_to_slot(&state, now));
        }
        let has_queue = state.closed.iter().any(|id| !state.lanes[id].queue.is_empty());
        state.dispatcher = has_queue.then(|| (number, now.checked_add(pause)));
        has_queue.then_some(pause)
    }

    /// Drops the calls that have waited too long, and returns the time until the next one has. With no
    /// caps, a queue that nothing has joined of late is a batch that will drain, and is left to do so.
    fn shed_from<T>(&self, lane: &mut Lane<T>, now: Instant) -> Duration {
        const OF_LATE: Duration = Duration::from_secs(1);
        while let Some((since, call)) = lane.queue.oldest() {
            match lane.max_wait.saturating_sub(now - since) {
                Duration::ZERO
                    if !self.caps.has_any()
                        && lane.limit().is_some()
                        && lane.queue.newest().is_some_and(|it| now - it > OF_LATE) =>
                {
                    return OF_LATE;
                }
                Duration::ZERO => drop(lane.queue.remove(call)),
                patience => return patience,
            }
        }
        Duration::MAX
    }
}

impl Caps {
    /// Calls may start up to `SLACK` early, so the interval is longer by as much, and no second holds
    /// too many.
    pub fn interval(&self) -> Option<Duration> {
        Some((Duration::from_secs(1) + SLACK) / self.per_second? + Duration::from_nanos(1))
    }

    pub fn has_any(&self) -> bool {
        self.max_concurrent.is_some() || self.per_second.is_some()
    }
}

impl State {
    /// The call whose turn it is, among the lanes that have room.
    fn next_call(&self, is_oldests_turn: bool) -> Option<(LaneId, CallId)> {
        let lanes = || {
            self.closed.iter().map(|id| (*id, &self.lanes[id])).filter(|(_, lane)| !lane.is_full())
        };
        let oldest = || {
            let oldest = lanes().filter_map(|(id, lane)| Some((lane.queue.oldest()?, id)));
            oldest.min_by_key(|(call, _)| *call).map(|((_, call), id)| (id, call))
        };
        is_oldests_turn.then(oldest).flatten().or_else(|| {
            let wanted = lanes().filter_map(|(id, lane)| Some((lane.queue.most_wanted()?, id)));
            wanted.min_by_key(|(call, _)| *call).map(|((_, call), id)| (id, call))
        })
    }
}

/// A call's place in a queue, given up on drop.
pub(crate) struct Place {
    scheduler: Arc<Scheduler>,
    lane: LaneId,
    call: CallId,
}

impl Place {
    pub fn set_demand(&self, demand: usize) {
        let mut state = lock(&self.scheduler.state);
        let Some(lane) = state.lanes.get_mut(&self.lane) else { return };
        let had_deadline = lane.queue.oldest().is_some();
        lane.queue.set_demand(self.call, demand);
        if !had_deadline {
            self.scheduler.changed.notify_waiters();
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut state = lock(&self.scheduler.state);
        let Some(lane) = state.lanes.get_mut(&self.lane) else { return };
        if lane.queue.abandon(self.call) && lane.queue.is_empty() {
            self.scheduler.relist(&mut state, self.lane);
            self.scheduler.changed.notify_waiters();
        }
    }
}
