//! Finds how many calls a route can take at once, by trying other limits and watching the latency.
//!
//! Below an origin's capacity, latency does not depend on the number of calls. Above it, more calls
//! only wait for each other. So a limit that is reached grows while latency stays near its best. When
//! latency is high the limit falls, and if that does not help, the origin is only slow, and the limit
//! goes back up. A limit that is not reached changes only if calls pile up below it.

use std::time::Duration;

use tokio::time::Instant;

use super::sample::{Reading, Sample, SampleId};

/// The limit of a route that is alone and of which nothing is known.
const FIRST: usize = 128;
const LEAST: usize = 3;
/// Fewer calls than this are no pile, however slow they are.
const SMALLEST_PILE: usize = 8;
/// A cost up to this multiple of the best shows that the origin has room.
const ROOMY: f64 = 1.5;
/// A cost past this multiple of the best is worth a lower limit.
const CROWDED: f64 = 3.0;
/// A pile grows by degrees, so a cost that jumps to this multiple of the best may be the origin's own.
const JUMP: f64 = 8.0;
/// A cost that grows by more than this from one sample to the next is still rising.
const DRIFT: f64 = 1.25;
/// After this many samples between the two, a lower limit is tried anyway.
const SAMPLES_TO_HOLD: u8 = 16;
/// Where no latency is known yet, a failure that is quicker than this is no time-out.
const PROMPT: Duration = Duration::from_millis(100);
/// This many wasted calls in a row, and then a quick success, are the end of an outage.
const OUTAGE: usize = 3;
/// How long calls wait on a route that shows nothing, before its limit doubles. Each such wait is a
/// third shorter than the last, so that thousands of long polls begin within two seconds.
const FIRST_SILENCE: Duration = Duration::from_millis(600);

pub(super) struct Limit {
    value: usize,
    trend: Trend,
    /// The cost of a call on an origin that has room, as far as is known.
    best: f64,
    /// The fewest calls that were running in any sample. The best may be lower still below that.
    lowest_level: usize,
    /// How many calls were running when the cost was last near the best.
    roomy_at: usize,
    was_roomy: bool,
    /// How many calls in a row have been wasted under the present limit, and how long the last one ran.
    wasted: (usize, Duration),
    /// The limit before calls began to be wasted.
    before_waste: usize,
    sample: Sample,
    /// Whether the sample is of calls that began at or near the limit.
    is_reached: bool,
    silent_since: Instant,
    /// How often the limit has doubled since a sample last came to an end.
    silences: i32,
    /// Silence alone takes the limit no higher than this before the next reading.
    ceiling: usize,
    last_ended: Option<Instant>,
    /// The longest that no call has ended, since the origin last had room.
    longest_pause: Duration,
}

#[derive(Clone, Copy)]
enum Trend {
    /// No limit has been too high yet.
    Starting,
    /// The cost has jumped to this. It is a pile if it rises on, and else the origin has become slower.
    Doubting {
        cost: f64,
    },
    /// The sample before this one had the limit `from`, and this `cost`.
    Falling {
        from: usize,
        cost: f64,
    },
    Holding {
        samples_left: u8,
    },
}

/// How a call ended, and after how long.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    Succeeded(Duration),
    Failed(Duration),
    Dropped(Duration),
}

impl Limit {
    /// Routes often share a database, so those that come up while `others` are busy start lower.
    pub fn new(others: usize, now: Instant) -> Self {
        Self {
            value: (FIRST / others.max(1)).max(FIRST / 16),
            trend: Trend::Starting,
            best: f64::INFINITY,
            lowest_level: usize::MAX,
            roomy_at: 0,
            was_roomy: true,
            wasted: (0, Duration::ZERO),
            before_waste: 0,
            sample: Sample::default(),
            is_reached: false,
            silent_since: now,
            silences: 0,
            ceiling: usize::MAX,
            last_ended: None,
            longest_pause: Duration::ZERO,
        }
    }

    pub fn get(&self) -> usize {
        self.value
    }

    /// Notes a call that has brought the number running to `running`.
    pub fn begin(&mut self, running: usize, has_queue: bool, now: Instant) -> Option<SampleId> {
        let is_near = 4 * running > 3 * self.value;
        let is_far = 2 * running <= self.value && !has_queue;
        // A sample is of calls near the limit, or of calls below it, and never of both.
        if !self.sample.is_whole() && if self.is_reached { is_far } else { is_near } {
            self.is_reached = is_near;
            self.sample.restart();
        }
        // A pile of slow calls stops growing at once, before its sample has come to an end.
        if self.is_pile(running)
            && self.sample.is_at_least(CROWDED * self.best, now)
            && !matches!(self.trend, Trend::Doubting { .. })
            && !self.has_jumped(now)
        {
            (self.value, self.was_roomy) = (self.value.min(running), false);
        }
        (is_near == self.is_reached).then(|| self.sample.add(running, now))?
    }

    /// Notes the end of a call. `is_overrun` says that callers are giving up.
    pub fn end(
        &mut self,
        call: Option<SampleId>,
        ending: Ending,
        running: usize,
        is_overrun: bool,
        now: Instant,
    ) {
        (self.longest_pause, self.last_ended) =
            (self.longest_pause.max(self.pause(now)), Some(now));
        let latency = self.latency_of(ending, now);
        let Some(reading @ Reading { cost, error, level }) =
            self.sample.end(call, latency, running, now)
        else {
            return;
        };
        let best_before = self.best;
        // One lucky sample must not stand for good, so the best follows the samples that are near it.
        self.best = match cost / self.best {
            ratio if ratio * error * ROOMY < 1.0 => cost * error,
            ratio if ratio < 1.0 || (ratio < ROOMY * error && level <= self.roomy_at) => {
                self.best * ratio.powf(0.25)
            }
            _ => self.best,
        };
        let is_doubting = matches!(self.trend, Trend::Doubting { .. });
        if self.is_reached || is_doubting || (self.is_pile(running) && cost > CROWDED * self.best) {
            let before = self.value;
            self.value = self.next_value(reading, best_before, is_overrun).max(LEAST);
            if self.value < before {
                self.wasted.0 = 0;
            }
            self.before_waste = if cost.is_finite() { 0 } else { self.before_waste.max(before) };
        }
        self.lowest_level = self.lowest_level.min(level);
        self.was_roomy = self.is_roomy(reading) && best_before.is_finite();
        if self.is_roomy(reading) {
            (self.roomy_at, self.longest_pause) = (level, Duration::ZERO);
        }
        // A slow origin shows late that it is crowded, so while it is at its limit it gets one doubling for each reading.
        self.ceiling = if self.is_reached {
            (2.0 * level as f64 / cost.min(1.0)) as usize
        } else {
            usize::MAX
        };
        (self.silent_since, self.silences) = (now, 0);
        self.sample.restart();
    }

    /// The latency that a call counts with, or `None` if it was wasted.
    fn latency_of(&mut self, ending: Ending, now: Instant) -> Option<Duration> {
        let best = Duration::try_from_secs_f64(self.best).ok();
        match (ending, best) {
            (Ending::Succeeded(latency), _) => {
                let (in_a_row, ran) = std::mem::take(&mut self.wasted);
                // A crowded origin recovers by degrees, so this one was down, and the limit was not the cure.
                if in_a_row >= OUTAGE && self.before_waste > 0 && 2 * latency < ran {
                    self.value = std::mem::take(&mut self.before_waste).max(self.value);
                    (self.trend, self.best, self.was_roomy) =
                        (Trend::Starting, f64::INFINITY, true);
                    self.silent_since = now;
                    self.sample.restart();
                }
                Some(latency)
            }

            // A prompt failure is no sign of load, whereas a slow one may be a time-out.
            (Ending::Failed(ran), Some(best)) if ran < best.mul_f64(CROWDED) => Some(ran.max(best)),
            // Its callers had spent their patience in the queue.
            (Ending::Dropped(ran), Some(best)) if ran < best / 2 => Some(best),
            (Ending::Failed(ran), None) if ran < PROMPT => {
                self.sample.restart();
                None
            }
            (Ending::Failed(ran) | Ending::Dropped(ran), _) => {
                self.wasted = (self.wasted.0 + 1, ran);
                None
            }
        }
    }

    /// Notes that calls have begun to queue.
    pub fn note_queue(&mut self, now: Instant) {
        self.silent_since = now;
    }

    /// Doubles the limit if calls are queued and nothing shows that it should not. Returns when to
    /// ask again. A route that ends no call for `hung_after` may have begun to hold long polls.
    pub fn bear_silence(
        &mut self,
        hung_after: Duration,
        is_overrun: bool,
        now: Instant,
    ) -> Instant {
        let pause = |silences: i32| FIRST_SILENCE.mul_f64(0.66f64.powi(silences.min(8)));
        let due = self.silent_since + pause(self.silences);
        if now < due {
            return due;
        }
        let looks_roomy = match self.trend {
            Trend::Starting | Trend::Holding { .. } if !is_overrun && self.has_jumped(now) => true,
            Trend::Starting => {
                self.was_roomy
                    && self.value < self.ceiling
                    && !self.sample.is_at_least(ROOMY * self.best, now)
            }
            Trend::Doubting { cost } => !self.sample.is_at_least(ROOMY * cost, now),
            Trend::Falling { .. } | Trend::Holding { .. } => false,
        };
        let is_hung = !is_overrun && self.pause(now) >= hung_after;
        if is_hung || looks_roomy {
            (self.value, self.silent_since) = (self.value.saturating_mul(2), now);
            self.silences += i32::from(is_hung || self.best.is_infinite());
        }
        now + pause(self.silences)
    }

    /// The limit to try next. `best_before` is the best cost as it was before `reading`.
    fn next_value(&mut self, reading: Reading, best_before: f64, is_overrun: bool) -> usize {
        let (Reading { cost, error, level }, is_roomy) = (reading, self.is_roomy(reading));
        // By Little's law, the origin has room for fewer calls by as much as they are slower.
        let excess = if cost.is_finite() { cost / self.best } else { 4.0 * ROOMY };
        // The first step down is a small one, in case the origin has only become slower.
        let is_sure =
            is_overrun || cost.is_infinite() || matches!(self.trend, Trend::Falling { .. });
        let lower =
            (level as f64 / (excess / ROOMY).clamp(2.0, if is_sure { 8.0 } else { 2.0 })) as usize;
        let fall = (lower, Trend::Falling { from: level, cost });
        let hold = |samples_left| Trend::Holding { samples_left };
        let may_have_slowed = !is_overrun && self.has_paused(Duration::ZERO);
        let next;
        (next, self.trend) = match self.trend {
            _ if cost.is_infinite() => fall,
            // Fewer calls were not much faster.
            Trend::Falling { from, cost: before }
                if cost * if is_roomy { error } else { 1.0 }
                    > before * (level as f64 / from as f64).powf(0.4)
                    || level <= LEAST =>
            {
                // They may have waited behind the pile, so it takes a long fall to show that the cost is the origin's own.
                if excess > CROWDED && !may_have_slowed && level > LEAST.max(from / 4) {
                    self.trend = Trend::Falling { from, cost: before.max(cost) };
                    return lower;
                }
                self.best = cost * error.sqrt();
                if excess > CROWDED && !is_overrun {
                    (from.max(2 * level), Trend::Starting)
                } else {
                    (from.min(2 * level), hold(SAMPLES_TO_HOLD))
                }
            }
            // The first sample may have caught only the start of a change, which is no pile.
            Trend::Doubting { cost: before } if cost > CROWDED * before && !is_overrun => {
                (self.value.max(2 * level), Trend::Doubting { cost })
            }
            Trend::Doubting { cost: before } if cost > DRIFT * before || is_overrun => fall,
            Trend::Doubting { .. } => {
                self.best = cost * error.sqrt();
                (self.value.max(2 * level), Trend::Starting)
            }
            // They were faster, and fewer still may be faster again.
            Trend::Falling { cost: before, .. }
                if !is_roomy
                    || ROOMY * cost < best_before
                    || before.is_infinite()
                    || (is_overrun && level / 2 < self.lowest_level) =>
            {
                fall
            }
            Trend::Falling { .. } => (self.value, hold(SAMPLES_TO_HOLD)),
            // A cost far below the best shows that the best was measured on a crowded origin.
            _ if is_overrun && best_before.is_finite() && ROOMY * cost * error < best_before => {
                fall
            }
            trend if is_roomy => {
                // Where callers are giving up, each needless call at once makes more of them do so.
                let is_starting = matches!(trend, Trend::Starting);
                let aim = if is_overrun && !is_starting { ROOMY } else { 2.0 * error };
                let higher = (level as f64 * (aim / excess).min(2.0)).ceil() as usize;
                (self.value.max(higher), if is_starting { trend } else { hold(SAMPLES_TO_HOLD) })
            }
            _ if may_have_slowed && excess >= JUMP => {
                (self.value.max(2 * level), Trend::Doubting { cost })
            }
            _ if excess >= if is_overrun { 2.0 } else { CROWDED } => fall,
            // Too low a limit loses more than too high a one, so it errs upwards while nobody is lost.
            _ if !is_overrun => (self.value.max(level + level.div_ceil(4)), hold(0)),
            Trend::Holding { samples_left: left @ 1.. } => (self.value, hold(left - 1)),
            _ => {
                self.lowest_level = usize::MAX;
                fall
            }
        };
        next
    }

    fn is_roomy(&self, Reading { cost, error, .. }: Reading) -> bool {
        cost.is_finite() && cost <= ROOMY * self.best * error.sqrt()
    }

    /// The time since a call last ended.
    fn pause(&self, now: Instant) -> Duration {
        self.last_ended.map_or(Duration::ZERO, |ended| now - ended)
    }

    /// An origin that becomes slower at a stroke ends no call for a while, whereas a pile goes on ending them.
    fn has_paused(&self, so_far: Duration) -> bool {
        self.longest_pause.max(so_far).as_secs_f64() >= 2.0 * self.best
    }

    fn has_jumped(&self, now: Instant) -> bool {
        self.has_paused(self.pause(now)) && self.sample.is_at_least(JUMP * self.best, now)
    }

    /// Whether far more calls are running than when the origin last had room.
    fn is_pile(&self, running: usize) -> bool {
        running >= SMALLEST_PILE.max(2 * self.roomy_at)
    }
}
