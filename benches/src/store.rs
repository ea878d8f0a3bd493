//! What the store holds: its memory, and its hit ratio beside moka's.

use std::convert::Infallible;
use std::process::Command;

use bytes::Bytes;
use http_body_util::Empty;
use rand::SeedableRng;
use rand::distr::Distribution;
use rand::rngs::StdRng;
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::StampedeGuardLayer;

use crate::peers::TTL;
use crate::workload::{Keys, Origin, Workload};

const CAPACITY: usize = 256 << 20;

/// In a process of its own, whose allocator has no freed memory to use again.
pub fn memory() {
    println!("\nMemory after 10,000,000 distinct keys, against a capacity of 256 MiB");
    for body in ["100", "1024"] {
        assert!(
            Command::new(std::env::current_exe().unwrap())
                .args(["--fill", body])
                .status()
                .unwrap()
                .success()
        );
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn fill(body: usize) {
    let resident = || {
        let status =
            std::fs::read_to_string("/proc/self/status").expect("this measure needs Linux");
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0
    };
    let (workload, before) =
        (Workload { keys: Keys::Distinct, body, ..Workload::USUAL }, resident());
    let mut service =
        StampedeGuardLayer::http().ttl(TTL).capacity(CAPACITY).build().layer(Origin(workload));
    for key in 0..10_000_000 {
        workload.send::<_, Empty<Bytes>, _>(&mut service, key).await;
    }
    println!(
        "  {:<22}{:>9.2}x",
        format!("bodies of {body} B"),
        (resident() - before) / CAPACITY as f64
    );
}

#[tokio::main(flavor = "current_thread")]
pub async fn hit_ratios() {
    const ENTRIES: u64 = 10_000;
    println!("\nHit ratio, 10,000 entries, 3,000,000 requests     tower-stampede     moka");
    for (exponent, has_scans) in [(0.8, false), (1.0, false), (1.2, false), (1.0, true)] {
        let ranks =
            rand_distr::Zipf::new(1e6, exponent).unwrap().sample_iter(StdRng::seed_from_u64(7));
        // A scan of ten times the capacity, in every 500,000 requests.
        let key = |(number, rank): (u64, f64)| {
            if has_scans && number % 500_000 >= 400_000 { 2_000_000 + number } else { rank as u64 }
        };
        let trace: Vec<_> = (0..3_000_000).zip(ranks).map(key).collect();

        let guard = StampedeGuardLayer::keyed(|key: &u64| Some(*key))
            .ttl(TTL)
            .capacity(ENTRIES as usize)
            .build();
        let service = guard.layer(service_fn(async |_| Ok::<_, Infallible>(())));
        let (moka, mut moka_hits) = (moka::future::Cache::new(ENTRIES), 0);
        for &key in &trace {
            service.clone().oneshot(key).await.unwrap();
            moka_hits += u32::from(!moka.entry(key).or_insert(()).await.is_fresh());
        }
        let name = format!(
            "Zipf({exponent}) over 1,000,000 keys{}",
            if has_scans { ", with scans" } else { "" }
        );
        println!(
            "  {name:<46}{:>15.1}%{:>8.1}%",
            100.0 * guard.stats().hit_ratio(),
            100.0 * f64::from(moka_hits) / trace.len() as f64
        );
    }
}
