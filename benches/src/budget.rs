//! What a call pays for its wait in the budget's queue, which must not grow with the queue.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{OriginBudget, StampedeGuardLayer};

use crate::harness::{Contender, Race};

pub fn races() -> Vec<Race> {
    let queues = || {
        vec![
            burst("1,000, no budget", 1000, None),
            burst("1,000 queued", 1000, Some(16)),
            burst("100,000, no budget", 100_000, None),
            burst("100,000 queued", 100_000, Some(16)),
        ]
    };
    vec![Race::new("Each miss of a burst of distinct keys", queues).warmed_by(1)]
}

fn burst(name: &'static str, keys: u32, max_concurrent: Option<usize>) -> Contender {
    let mut builder = StampedeGuardLayer::keyed(|key: &u32| Some(*key));
    if let Some(calls) = max_concurrent {
        let budget = OriginBudget::builder().max_concurrent(calls).max_queue(keys as usize);
        builder = builder.budget(budget.max_wait(Duration::MAX).build());
    }
    let service = builder.build().layer(service_fn(async |_| {
        tokio::task::yield_now().await;
        Ok::<_, Infallible>(())
    }));
    Contender::timing_itself(name, (), async move |(), _| {
        let began = Instant::now();
        let requests: Vec<_> =
            (0..keys).map(|key| tokio::spawn(service.clone().oneshot(key))).collect();
        for request in requests {
            request.await.unwrap().unwrap();
        }
        began.elapsed() / keys
    })
}
