//! Fleets of real processes, and of guards in this one, on real `redis-server`s.
//!
//! Set `REDIS_SERVER` to test another server, such as `valkey-server`.

#[path = "../support/log.rs"]
mod log;
#[path = "../support/rig.rs"]
#[expect(dead_code)]
mod rig;
#[path = "../support/subscriber.rs"]
mod subscriber;

mod budgets;
mod clusters;
mod deploys;
mod format;
mod functions;
mod harness;
mod invalidation;
mod leases;
mod node;
mod outages;
mod pressure;
mod protocols;
mod relay;
mod scale;
mod servers;
mod soak;

use libtest_mimic::{Arguments, Trial};

/// Lists a module's `async fn()`s as its tests.
#[macro_export]
macro_rules! trials {
    ($($test:ident),+ $(,)?) => {
        pub fn trials() -> Vec<libtest_mimic::Trial> {
            vec![$(libtest_mimic::Trial::test(stringify!($test), || Ok($crate::run($test())))),+]
        }
    };
}

fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        tokio::time::timeout(rig::secs(90) + soak::length(), test).await.expect("the test hung")
    });
}

fn main() {
    if let Ok(setting) = std::env::var(node::SETTING) {
        return node::serve(&setting);
    }
    let modules = [
        budgets::trials,
        clusters::trials,
        deploys::trials,
        format::trials,
        functions::trials,
        invalidation::trials,
        leases::trials,
        outages::trials,
        pressure::trials,
        protocols::trials,
        scale::trials,
        soak::trials,
    ];
    let trials: Vec<Trial> = modules.iter().flat_map(|trials| trials()).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
