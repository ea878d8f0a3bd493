//! The engine's state, for stats and metrics.

use std::sync::Arc;

use super::{Capacity, Engine, Protocol};
use crate::observe::{Observer, Stats};

impl<P: Protocol> Engine<P> {
    #[inline]
    pub fn observer(&self) -> &Observer {
        &self.settings.observer
    }

    pub fn stats(&self) -> Stats {
        let entries = self.write().entries;
        Stats {
            entries,
            bytes: matches!(self.capacity, Capacity::Bytes { .. }).then(|| self.memory.used()),
            is_shared_tier_up: self.fleet.as_ref().map(|fleet| fleet.is_available()),
            circuit: self.settings.gate.breaker.as_ref().map(|breaker| breaker.state()),
            ..self.observer().snapshot()
        }
    }

    #[cfg(feature = "metrics")]
    pub fn publish_metrics(&self) {
        self.observer().publish(|| self.stats());
    }

    /// Starts to publish metrics every second, once there is a runtime to do it on.
    pub fn start_publishing(self: &Arc<Self>) {
        #[cfg(feature = "metrics")]
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let publish = async |engine: Arc<Self>| {
                let second = std::time::Duration::from_secs(1);
                while tokio::time::timeout(second, engine.background.cancelled()).await.is_err() {
                    engine.publish_metrics();
                }
                engine.publish_metrics();
            };
            self.observer().start_publisher(|| drop(runtime.spawn(publish(self.clone()))));
        }
    }
}
