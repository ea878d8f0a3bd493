//! One running call's share of its lane and of the caps.

use std::sync::Arc;

use tokio::time::Instant;

use super::{LaneId, Scheduler};
use crate::origin::QuotaPermit;
use crate::origin::limit::Ending;
use crate::origin::sample::SampleId;
use crate::sync::lock;

pub(in crate::origin) struct Slot {
    scheduler: Arc<Scheduler>,
    lane: LaneId,
    sample: Option<SampleId>,
    began: Instant,
    /// It is `None` until its call has an answer.
    has_succeeded: Option<bool>,
    pub(super) was_queued: bool,
    is_in_lane: bool,
    is_unconfirmed: bool,
    pub(super) is_nested: bool,
    quota_permit: Option<QuotaPermit>,
    /// Whether its call has ended with a caller still there, or never had one to lose.
    is_wanted: bool,
}

impl Slot {
    pub(super) fn new(
        scheduler: Arc<Scheduler>,
        lane: LaneId,
        sample: Option<SampleId>,
        began: Instant,
    ) -> Self {
        Self {
            is_unconfirmed: scheduler.quota.is_some(),
            scheduler,
            lane,
            sample,
            began,
            has_succeeded: None,
            was_queued: false,
            is_in_lane: true,
            is_nested: false,
            quota_permit: None,
            is_wanted: false,
        }
    }

    pub fn conclude(&mut self, has_succeeded: bool, is_wanted: bool) {
        self.has_succeeded = Some(has_succeeded);
        self.is_wanted |= is_wanted;
    }

    pub fn for_refresh(mut self) -> Self {
        self.is_wanted = true;
        self
    }

    pub fn is_unconfirmed(&self) -> bool {
        self.is_unconfirmed
    }

    /// Waits for the call's turn under the fleet's caps, and returns whether it came in time.
    pub async fn confirm(&mut self) -> bool {
        let scheduler = &self.scheduler;
        let Some(quota) = &scheduler.quota else { return true };
        let Some(permit) = quota.take(scheduler.caps, self.is_nested).await else { return false };
        (self.quota_permit, self.began, self.is_unconfirmed) =
            (Some(permit), Instant::now(), false);
        let mut state = lock(&scheduler.state);
        state.unconfirmed -= 1;
        drop(scheduler.hand_out(state, self.began));
        scheduler.changed.notify_waiters();
        true
    }

    pub fn is_capped(&self) -> bool {
        self.scheduler.caps.max_concurrent.is_some()
    }

    /// Gives up the call's place in its lane, and if it `has_ended`, that under the caps too.
    pub fn release(&mut self, has_ended: bool) {
        let (scheduler, now) = (&self.scheduler, Instant::now());
        let mut state = lock(&scheduler.state);
        state.running -= usize::from(has_ended);
        state.unconfirmed -= usize::from(std::mem::take(&mut self.is_unconfirmed));
        if std::mem::take(&mut self.is_in_lane) {
            let ran = now - self.began;
            let ending = match self.has_succeeded {
                Some(true) => Ending::Succeeded(ran),
                Some(false) => Ending::Failed(ran),
                None => Ending::Dropped(ran),
            };
            let lane = scheduler.lane(&mut state, self.lane, now);
            lane.end(self.sample, ending, self.is_wanted, now);
            if self.was_queued {
                lane.queue.note_end(self.is_wanted);
            }
            scheduler.relist(&mut state, self.lane);
        }
        let state = scheduler.hand_out(state, now);
        // Only the dispatcher knows when the pace allows the next call.
        if scheduler.caps.per_second.is_some() && state.dispatcher.is_some() {
            drop(state);
            scheduler.changed.notify_waiters();
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.release(true);
    }
}
