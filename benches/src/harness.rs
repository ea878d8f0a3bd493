//! Interleaved rounds, and their medians.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Barrier;
use std::time::{Duration, Instant};

const ROUNDS: usize = 21;
const ROUND_TIME: Duration = Duration::from_millis(40);

thread_local! {
    static ORIGIN_CALLS: Cell<u64> = const { Cell::new(0) };
}

/// Every origin calls this, so that a contender that misses where it should hit fails the run.
#[inline]
pub fn count_origin_call() {
    ORIGIN_CALLS.set(ORIGIN_CALLS.get() + 1);
}

/// Runs the operations with the given numbers, and returns how long they took.
type Runner = Box<dyn Fn(Range<u64>, &Barrier) -> Duration + Sync>;

pub struct Contender {
    name: &'static str,
    calls_origin: bool,
    run: Runner,
}

impl Contender {
    /// Each thread works on its own clone of `state`.
    pub fn new<S: Clone + Sync + 'static>(
        name: &'static str,
        state: S,
        operation: impl AsyncFn(&mut S, u64) + Sync + 'static,
    ) -> Self {
        Self::in_rounds(name, state, async move |state, numbers| {
            let began = Instant::now();
            for number in numbers {
                operation(state, number).await;
            }
            began.elapsed()
        })
    }

    /// For an operation with a set-up that does not count. Its figure is the median of a round.
    pub fn timing_itself<S: Clone + Sync + 'static>(
        name: &'static str,
        state: S,
        operation: impl AsyncFn(&mut S, u64) -> Duration + Sync + 'static,
    ) -> Self {
        Self::in_rounds(name, state, async move |state, numbers| {
            let mut times = Vec::new();
            for number in numbers {
                times.push(operation(state, number).await.as_secs_f64());
            }
            Duration::from_secs_f64(times.len() as f64 * median(times))
        })
    }

    fn in_rounds<S: Clone + Sync + 'static>(
        name: &'static str,
        state: S,
        round: impl AsyncFn(&mut S, Range<u64>) -> Duration + Sync + 'static,
    ) -> Self {
        let run: Runner = Box::new(move |numbers, start| {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let mut state = state.clone();
            start.wait();
            runtime.block_on(round(&mut state, numbers))
        });
        Self { name, calls_origin: false, run }
    }

    /// Keeps `resource` alive for as long as the race.
    pub fn keeping(self, resource: impl Sync + 'static) -> Self {
        let Self { name, calls_origin, run } = self;
        Self {
            name,
            calls_origin,
            run: Box::new(move |numbers, start| (run(numbers, start), &resource).0),
        }
    }

    /// Every operation is meant to reach the origin.
    pub fn calling_origin(self) -> Self {
        Self { calls_origin: true, ..self }
    }

    /// Nanoseconds per operation on each thread, and the origin calls of all.
    fn round(&self, first: u64, count: u64, threads: u64) -> (f64, u64) {
        let start = Barrier::new(threads as usize);
        let work = |thread| {
            let first = first + thread * count;
            ((self.run)(first..first + count, &start), ORIGIN_CALLS.get())
        };
        let results: Vec<_> = std::thread::scope(|scope| {
            let handles: Vec<_> =
                (0..threads).map(|thread| scope.spawn(move || work(thread))).collect();
            handles.into_iter().map(|handle| handle.join().unwrap()).collect()
        });
        let slowest = results.iter().map(|(time, _)| *time).max().unwrap();
        (slowest.as_nanos() as f64 / count as f64, results.iter().map(|(_, calls)| calls).sum())
    }
}

/// Contenders at one job. The first is the one that the others are compared with.
pub struct Race {
    pub title: String,
    threads: u64,
    warm_up: u64,
    contenders: Box<dyn FnOnce() -> Vec<Contender>>,
}

impl Race {
    pub fn new(title: &str, contenders: impl FnOnce() -> Vec<Contender> + 'static) -> Self {
        Self {
            title: title.to_owned(),
            threads: 1,
            warm_up: 20_000,
            contenders: Box::new(contenders),
        }
    }

    pub fn on_threads(self, threads: u64) -> Self {
        Self { title: format!("{}, {threads} threads", self.title), threads, ..self }
    }

    /// Enough operations to fill every key, or few if they are slow.
    pub fn warmed_by(self, operations: u64) -> Self {
        Self { warm_up: operations, ..self }
    }

    pub fn run(self) {
        let mut contenders = (self.contenders)();
        if let Ok(only) = std::env::var("ONLY") {
            // For a profiler.
            contenders.retain(|contender| only.split(',').any(|name| contender.name == name));
        }
        let size_round = |contender: &Contender| {
            contender.round(0, self.warm_up, 1);
            let began = Instant::now();
            contender.round(self.warm_up, self.warm_up, 1);
            (ROUND_TIME.div_duration_f64(began.elapsed()) * self.warm_up as f64).ceil() as u64
        };
        let counts: Vec<_> = contenders.iter().map(size_round).collect();
        let mut times = vec![Vec::new(); contenders.len()];
        for round in 0..ROUNDS as u64 {
            for ((contender, &count), times) in contenders.iter().zip(&counts).zip(&mut times) {
                let first = 2 * self.warm_up + round * count * self.threads;
                let (nanos, calls) = contender.round(first, count, self.threads);
                let expected = if contender.calls_origin { count * self.threads } else { 0 };
                assert_eq!(
                    calls, expected,
                    "origin calls of {} in {:?}",
                    contender.name, self.title
                );
                times.push(nanos);
            }
        }

        let medians: Vec<_> = times.into_iter().map(median).collect();
        let slowest = medians.iter().copied().fold(0.0, f64::max);
        println!("\n{}", self.title);
        for (contender, nanos) in contenders.iter().zip(&medians) {
            let bar = "█".repeat((30.0 * nanos / slowest).ceil() as usize);
            println!("  {:<22}{nanos:>9.0} ns {:>7.2}x  {bar}", contender.name, nanos / medians[0]);
        }
    }
}

pub fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}
