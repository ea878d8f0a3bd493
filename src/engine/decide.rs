//! What a request does next, as one pure function. It says when stale is served, given the entry's
//! stage, which `Freshness` works out and `Entry::withdraw` can end early.
//!
//! A stale entry is served in two ways. Within `stale_while_revalidate`, or after a soft purge, it
//! answers at once and one call refreshes it. Within `stale_if_error` it answers only in place of a
//! call that has failed, is overdue, has paused in its body, waits in the budget's queue or was
//! refused. After a failed refresh it also answers at once, during the back-off and while the next
//! call runs.

use crate::freshness::Stage;
use crate::observe::{Reason, Source};

/// The stored entry that suits the request.
#[derive(Clone, Copy, Debug)]
pub(super) struct EntryView {
    pub stage: Stage,
    /// A soft purge has covered it.
    pub is_soft_purged: bool,
    /// It wants a refresh, though it may still be fresh.
    pub is_due: bool,
    /// Its refreshes are paused, since the last one brought no value.
    pub is_backing_off: bool,
    pub last_refresh_failed: bool,
}

/// The flight of the request's key. A key with no flight looks like one with a vacant flight.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct FlightView {
    pub progress: Progress,
    /// One of its calls has failed or is overdue, or the tier did not answer in time.
    pub is_failing: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Progress {
    /// It needs a request to make a call.
    #[default]
    Vacant,
    Queued,
    Running,
    /// Its call has a body that newcomers may not follow, and that may yet be stored.
    Streaming,
    /// Its response is not for waiters.
    Unshared(Reason),
    /// It has ended in a failure or a refusal.
    Failed,
}

/// How far the request has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Arriving,
    Waiter,
    /// Its own request has been sent.
    Leader,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mode {
    Read,
    /// The response to this request may not be stored, so it starts no refresh.
    ReadWithoutStoring,
    /// It is sent to fill the store, so a stale value is of no use to it.
    Warm,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    Serve(Source),
    /// The refresh is left out if the budget or `max_background` has no room for it.
    ServeAndRefresh(Source),
    Lead,
    Wait,
    GoAlone(Reason),
    Fail,
}

pub(super) fn decide(
    entry: Option<EntryView>,
    flight: FlightView,
    role: Role,
    mode: Mode,
) -> Action {
    let from_store = entry.and_then(|entry| match (mode, role) {
        (Mode::Warm, Role::Arriving) => (entry.source() == Source::Fresh && !entry.is_due)
            .then_some(Action::Serve(Source::Fresh)),
        (Mode::Warm, _) => None,
        (_, Role::Arriving) => on_arrival(entry, flight, mode),
        (_, _) => (flight.prefers_stale(role) && entry.stage != Stage::Expired)
            .then_some(Action::Serve(Source::StaleIfError)),
    });
    from_store.unwrap_or(match (role, flight.progress) {
        (Role::Arriving | Role::Waiter, Progress::Unshared(reason)) => Action::GoAlone(reason),
        (Role::Waiter | Role::Leader, _) if mode == Mode::Warm && flight.is_failing => Action::Fail,
        // A leader waits for its own call, even if other calls have failed.
        (Role::Leader, _) | (_, Progress::Queued | Progress::Running) => Action::Wait,
        (_, Progress::Vacant | Progress::Streaming) => Action::Lead,
        (_, Progress::Failed) => Action::Fail,
    })
}

fn on_arrival(entry: EntryView, flight: FlightView, mode: Mode) -> Option<Action> {
    let may_call = flight.progress == Progress::Vacant && !entry.is_backing_off;
    let wants_refresh = mode == Mode::Read && (entry.is_due || entry.source() != Source::Fresh);
    let serve = Action::Serve(entry.source());
    match entry.stage {
        Stage::Fresh | Stage::Stale if wants_refresh && may_call => {
            Some(Action::ServeAndRefresh(entry.source()))
        }
        Stage::Fresh | Stage::Stale => Some(serve),
        Stage::StaleIfError if flight.progress == Progress::Queued => Some(serve),
        Stage::StaleIfError if entry.last_refresh_failed && !may_call => Some(serve),
        Stage::StaleIfError | Stage::Expired => None,
    }
}

impl EntryView {
    fn source(self) -> Source {
        source(self.stage, self.is_soft_purged)
    }
}

/// What serving an entry at `stage` is reported as.
pub(super) fn source(stage: Stage, is_soft_purged: bool) -> Source {
    match stage {
        Stage::Fresh if !is_soft_purged => Source::Fresh,
        Stage::Fresh | Stage::Stale => Source::Stale,
        Stage::StaleIfError | Stage::Expired => Source::StaleIfError,
    }
}

impl FlightView {
    /// Whether a request in the flight would rather have a stale value than go on with it.
    pub fn prefers_stale(self, role: Role) -> bool {
        match self.progress {
            Progress::Queued | Progress::Failed => true,
            Progress::Unshared(_) if role == Role::Waiter => false,
            _ => self.is_failing,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Action::*, Mode::*, Progress::*, Role::*, *};

    #[test]
    #[rustfmt::skip]
    fn the_table_of_decisions() {
        let at = |stage| EntryView { stage, is_soft_purged: false, is_due: false, is_backing_off: false, last_refresh_failed: false };
        let [fresh, stale, if_error, expired] = [Stage::Fresh, Stage::Stale, Stage::StaleIfError, Stage::Expired].map(at);
        let failed = |entry| EntryView { is_backing_off: true, last_refresh_failed: true, ..entry };
        let (due, outdated) = (EntryView { is_due: true, ..fresh }, EntryView { is_soft_purged: true, ..fresh });
        let (well, failing) = (|progress| FlightView { progress, is_failing: false }, |progress| FlightView { progress, is_failing: true });
        let private = Unshared(Reason::Private);
        for (entry, flight, role, mode, action) in [
            (None,                   well(Vacant),     Arriving, Read, Lead),
            (None,                   well(Running),    Arriving, Read, Wait),
            (None,                   well(private),    Arriving, Read, GoAlone(Reason::Private)),
            (None,                   well(Streaming),  Arriving, Read, Lead),
            (Some(stale),            well(Streaming),  Arriving, Read, Serve(Source::Stale)),
            (Some(fresh),            well(Vacant),     Arriving, Read, Serve(Source::Fresh)),
            (Some(due),              well(Vacant),     Arriving, Read, ServeAndRefresh(Source::Fresh)),
            (Some(outdated),         well(Vacant),     Arriving, Read, ServeAndRefresh(Source::Stale)),
            (Some(stale),            well(Vacant),     Arriving, Read, ServeAndRefresh(Source::Stale)),
            (Some(stale),            well(Vacant),     Arriving, ReadWithoutStoring, Serve(Source::Stale)),
            (Some(stale),            well(Running),    Arriving, Read, Serve(Source::Stale)),
            (Some(failed(stale)),    well(Vacant),     Arriving, Read, Serve(Source::Stale)),
            (Some(if_error),         well(Vacant),     Arriving, Read, Lead),
            (Some(if_error),         well(Running),    Arriving, Read, Wait),
            (Some(if_error),         well(Queued),     Arriving, Read, Serve(Source::StaleIfError)),
            (Some(failed(if_error)), well(Vacant),     Arriving, Read, Serve(Source::StaleIfError)),
            (Some(failed(expired)),  well(Vacant),     Arriving, Read, Lead),
            (Some(if_error),         failing(Vacant),  Waiter,   Read, Serve(Source::StaleIfError)),
            (Some(if_error),         failing(private), Waiter,   Read, GoAlone(Reason::Private)),
            (Some(if_error),         failing(Running), Leader,   Read, Serve(Source::StaleIfError)),
            (Some(expired),          failing(Vacant),  Waiter,   Read, Lead),
            (Some(expired),          well(Failed),     Waiter,   Read, Fail),
            (None,                   failing(Failed),  Leader,   Read, Wait),
            (Some(fresh),            well(Vacant),     Arriving, Warm, Serve(Source::Fresh)),
            (Some(due),              well(Vacant),     Arriving, Warm, Lead),
            (Some(stale),            well(Queued),     Waiter,   Warm, Wait),
            (Some(stale),            failing(Running), Leader,   Warm, Fail),
        ] {
            assert_eq!(decide(entry, flight, role, mode), action, "{entry:?} {flight:?} {role:?} {mode:?}");
        }
    }
}
