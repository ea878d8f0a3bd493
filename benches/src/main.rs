//! Measures the guard beside its peers and a bare service, in one run.
//!
//! ```sh
//! cargo run --release --manifest-path benches/Cargo.toml [-- PART_OF_A_TITLE]
//! ```
//!
//! A full stop ends a title, so `"HTTP hit."` runs that one alone. `ONLY=floor,tower-stampede`
//! picks contenders.

mod budget;
mod cache;
mod fleet;
mod grpc;
mod harness;
mod herd;
mod http;
mod keyed;
mod loopback;
mod peers;
mod purges;
mod servers;
mod store;
mod stream;
mod workload;

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        // What this program starts itself as.
        ["--fill", body] => store::fill(body.parse().unwrap()),
        ["--serve", port] => loopback::serve(port.parse().unwrap(), false),
        ["--serve-guarded", port] => loopback::serve(port.parse().unwrap(), true),
        ["--serve-stream", port] => stream::origin(port.parse().unwrap()),
        ["--proxy", origin, port] => stream::proxy(port.parse().unwrap(), origin.parse().unwrap()),
        ["--read", port, path] => stream::read(port.parse().unwrap(), path),
        _ => run(&arguments.join(" ").to_lowercase()),
    }
}

fn run(filter: &str) {
    let races = [
        http::races(),
        grpc::races(),
        keyed::races(),
        cache::races(),
        budget::races(),
        purges::races(),
        fleet::races(),
    ]
    .into_iter()
    .flatten();
    let mut jobs: Vec<(String, Box<dyn FnOnce()>)> =
        races.map(|race| (race.title.clone(), Box::new(|| race.run()) as _)).collect();
    jobs.push(("Hits during a large purge".into(), Box::new(purges::stalls)));
    jobs.push(("Hit ratio".into(), Box::new(store::hit_ratios)));
    jobs.push(("Memory".into(), Box::new(store::memory)));
    jobs.push(("Hits over loopback".into(), Box::new(loopback::race)));
    jobs.push(("One large stream".into(), Box::new(stream::race)));
    jobs.retain(|(title, _)| format!("{}.", title.to_lowercase()).contains(filter));
    assert!(!jobs.is_empty(), "no benchmark has {filter:?} in its title");
    jobs.into_iter().for_each(|(_, job)| job());
}
