//! Random schedules of requests, faults, purges and time, checked against the promises.
//!
//! `SCHEDULES=1000000` runs more of them. A failure names its seed.

use std::collections::HashSet;
use std::panic::{catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep};
use tower_stampede::{CircuitBreaker, OriginBudget};

use crate::rig::*;

const STEPS: u32 = 60;
const KEYS: u32 = 3;
const TTL: Duration = secs(10);
const FILL_TIMEOUT: Duration = secs(5);

#[test]
fn random_schedules_keep_the_promises() {
    let schedules =
        std::env::var("SCHEDULES").map_or(3000, |it| it.parse().expect("a number in SCHEDULES"));
    for seed in 0..schedules {
        let run = || {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            runtime.enable_time().start_paused(true).build().unwrap().block_on(simulate(seed));
        };
        assert!(catch_unwind(run).is_ok(), "the schedule with seed {seed} broke a promise");
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Good,
    Private,
    Error,
    Panic,
    Hang,
}

struct Call {
    key: u32,
    fate: Fate,
    ends: Instant,
}

type Calls = Arc<Mutex<Vec<Call>>>;

/// What was so when a request began.
struct Start {
    key: u32,
    time: Instant,
    /// Calls before this one began before the key's last hard purge.
    first_valid_call: usize,
}

/// Answers with the index of its call in `calls`.
fn origin(calls: Calls, seed: u64) -> Origin {
    use Fate::*;
    Origin::new(move |number, key| {
        let mut random = StdRng::seed_from_u64(seed << 16 | number as u64);
        let fates = [Good, Good, Good, Good, Good, Good, Private, Error, Error, Panic, Hang];
        let fate = *fates.choose(&mut random).unwrap();
        let delay = ms(*[0, 1, 20, 900, 7000].choose(&mut random).unwrap());
        calls.lock().unwrap().push(Call { key, fate, ends: Instant::now() + delay });
        after(delay, number - 1).then(move |index| async move {
            match fate {
                Good => Ok(index.to_string()),
                Private => Ok(format!("{PRIVATE}{index}")),
                Error => Err("down".into()),
                Panic => resume_unwind(Box::new("a scripted panic")),
                Hang => std::future::pending().await,
            }
        })
    })
}

fn options(random: &mut StdRng) -> Options {
    Options {
        ttl: Some(TTL),
        beta: *[0.0, 1.0].choose(random).unwrap(),
        stale_while_revalidate: Some(secs(*[0, 5].choose(random).unwrap())),
        stale_if_error: Some(secs(*[0, 15].choose(random).unwrap())),
        fill_timeout: FILL_TIMEOUT,
        max_background: *[0, 1, 64].choose(random).unwrap(),
        bytes: *[4096, 1 << 20, 1 << 20].choose(random).unwrap(),
        budget: random.random_bool(0.3).then(|| OriginBudget::builder().max_concurrent(2).build()),
        breaker: random.random_bool(0.3).then(CircuitBreaker::default),
        ..Options::default()
    }
}

async fn simulate(seed: u64) {
    let (mut random, calls) = (StdRng::seed_from_u64(seed), Calls::default());
    let (origin, options) = (origin(calls.clone(), seed), options(&mut random));
    let oldest = TTL + options.stale_while_revalidate.max(options.stale_if_error).unwrap();
    let (rig, guard) = PROTOCOLS[seed as usize % 3].set_up(options, &origin);

    let (mut requests, mut first_valid_call) = (Vec::new(), [0; KEYS as usize]);
    for _ in 0..STEPS {
        let key = random.random_range(0..KEYS);
        let purge = *[Purge::Key(key), Purge::Tag(key), Purge::All].choose(&mut random).unwrap();
        match random.random_range(0..20) {
            0..10 => {
                let first_valid_call = first_valid_call[key as usize];
                requests.push((
                    Start { key, time: Instant::now(), first_valid_call },
                    start(&guard, key),
                ));
            }
            10..12 => _ = requests.iter().rev().nth(key as usize).map(|(_, task)| task.abort()),
            12 => {
                rig.purge(purge).await;
                match purge {
                    Purge::All => first_valid_call.fill(origin.calls()),
                    _ => first_valid_call[key as usize] = origin.calls(),
                }
            }
            13 => rig.purge_softly(purge).await,
            14..16 => yield_now().await,
            _ => sleep(ms(*[1, 20, 900, 5000, 11_000].choose(&mut random).unwrap())).await,
        }
        assert!(origin.calls() <= requests.len(), "a request caused two calls");
    }
    // Long enough for each request in turn to give up on the one before.
    sleep(2 * FILL_TIMEOUT * STEPS).await;

    let calls = calls.lock().unwrap();
    let (mut hung, mut panicked, mut private) = (0, 0, HashSet::new());
    for (start, task) in requests {
        match tokio::task::unconstrained(task).now_or_never() {
            None => hung += 1,
            Some(Err(ended)) => panicked += usize::from(ended.is_panic()),
            Some(Ok(Err(_))) => {}
            Some(Ok(Ok(text))) => {
                let index: usize = text.trim_start_matches(PRIVATE).parse().unwrap();
                let call = &calls[index];
                assert_eq!(call.key, start.key, "an answer went to another key");
                assert!(index >= start.first_valid_call, "an answer outlived a purge");
                assert!(start.time <= call.ends + oldest, "an answer was past its limit");
                assert!(
                    call.fate == Fate::Good || private.insert(index),
                    "a private answer was shared"
                );
            }
        }
    }
    let count = |fate| calls.iter().filter(|call| call.fate == fate).count();
    assert!(hung <= origin.running(), "a request hangs on a call that is not its own");
    assert!(panicked <= count(Fate::Panic), "a panic spread");
    assert!(origin.running() <= count(Fate::Hang), "a call was left unpolled");
    assert_eq!(rig.stats().fills_queued, 0, "a call was left in the queue");
}
