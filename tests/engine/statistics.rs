//! Jitter and early refresh do what their mathematics says. All seeded.

use tokio::time::{Instant, sleep};

use crate::for_every_protocol;
use crate::rig::*;

for_every_protocol!(a_hot_key_never_goes_stale, no_refresh_comes_in_the_first_half_of_a_lifetime);

#[tokio::test(start_paused = true)]
async fn entries_filled_together_expire_evenly_over_the_jitter_window() {
    const ENTRIES: u32 = 10_000;
    let origin = Origin::versions(ms(0));
    let options = Options {
        ttl: Some(secs(100)),
        jitter: 0.2,
        stale_while_revalidate: Some(secs(0)),
        ..Options::default()
    };
    let guard = Protocol::Keyed.guard(options, &origin);
    let expired_in_step = async |step| {
        sleep(step).await;
        let before = origin.calls();
        for key in 0..ENTRIES {
            get(&guard, key).await.unwrap();
        }
        (origin.calls() - before) as f64
    };
    assert_eq!(expired_in_step(ms(0)).await, 10_000.0);
    assert_eq!(expired_in_step(ms(99_999)).await, 0.0);
    sleep(ms(1)).await;
    let mut counts = Vec::new();
    for _ in 0..20 {
        counts.push(expired_in_step(secs(1)).await);
    }
    assert_eq!(counts.iter().sum::<f64>(), 10_000.0);
    // Chi-squared with 19 degrees of freedom is under 43.8 in 999 cases of 1,000.
    let chi_squared: f64 = counts.iter().map(|count| (count - 500.0).powi(2) / 500.0).sum();
    assert!(chi_squared < 43.8, "{counts:?}");
}

#[tokio::test(start_paused = true)]
async fn the_mean_head_start_is_what_xfetch_predicts() {
    const LIFETIMES: usize = 150;
    let (delta, ttl) = (ms(100), secs(6));
    for (beta, n) in [(1.0, 10), (1.0, 50), (2.0, 20), (0.5, 50)] {
        let log = Log::default();
        let origin = log.numbers(delta);
        let guard =
            Protocol::Keyed.guard(Options { ttl: Some(ttl), beta, ..Options::default() }, &origin);
        while origin.calls() <= LIFETIMES {
            get(&guard, 1).await.unwrap();
            sleep(delta / n).await;
        }
        let starts = log.times();
        let mean_cycle = (starts[LIFETIMES] - starts[0]).as_secs_f64() / LIFETIMES as f64;
        let head_start = (delta + ttl).as_secs_f64() - mean_cycle;
        let predicted = beta * delta.as_secs_f64() * ((f64::from(n) * beta).ln() + 0.577);
        println!("beta {beta}, n {n}: {head_start:.3} s against {predicted:.3} s");
        assert!(
            (head_start / predicted - 1.0).abs() < 0.1,
            "beta {beta}, n {n}: {head_start} against {predicted}"
        );
    }
}

async fn a_hot_key_never_goes_stale(protocol: Protocol) {
    let log = Log::default();
    let origin = log.numbers(ms(100));
    // With no stale window, an expired entry would make a request wait.
    let options = Options {
        ttl: Some(secs(3)),
        beta: 1.0,
        stale_while_revalidate: Some(secs(0)),
        ..Options::default()
    };
    let guard = protocol.guard(options, &origin);
    get(&guard, 1).await.unwrap();
    while origin.calls() < 30 {
        let asked = Instant::now();
        let call: usize = get(&guard, 1).await.unwrap().parse().unwrap();
        assert_eq!(asked.elapsed(), ms(0));
        assert!(log.times()[call - 1].elapsed() < ms(3100));
        sleep(ms(2)).await;
    }
}

async fn no_refresh_comes_in_the_first_half_of_a_lifetime(protocol: Protocol) {
    let log = Log::default();
    let origin = log.numbers(secs(1));
    let guard =
        protocol.guard(Options { ttl: Some(secs(2)), beta: 100.0, ..Options::default() }, &origin);
    while origin.calls() < 10 {
        get(&guard, 1).await.unwrap();
        sleep(ms(10)).await;
    }
    for pair in log.times().windows(2) {
        assert!((secs(2)..ms(2100)).contains(&(pair[1] - pair[0])));
    }
}
