//! A call's place under `max_concurrent`, kept until its body ends.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use super::scheduler::Slot;

/// A reader that takes nothing for this long has stalled.
pub(crate) const STALL: Duration = Duration::from_secs(10);

/// It is given back on drop, or once the body's reader has stalled or its origin has long been
/// silent, since a few such bodies must not shut everyone else out.
#[expect(missing_debug_implementations, reason = "unnameable by users")]
pub struct BodyPermit {
    awaits_origin: watch::Sender<bool>,
}

impl BodyPermit {
    pub(super) fn new(slot: Slot, longest_silence: Duration) -> Self {
        let (awaits_origin, mut polls) = watch::channel(false);
        tokio::spawn(async move {
            let _slot = slot;
            loop {
                let patience = if *polls.borrow_and_update() { longest_silence } else { STALL };
                let Ok(Ok(())) = timeout(patience, polls.changed()).await else { return };
            }
        });
        Self { awaits_origin }
    }

    /// Notes that the body has been polled, and whether it was pending.
    pub(crate) fn note_poll(&self, is_pending: bool) {
        self.awaits_origin.send_replace(is_pending);
    }
}
