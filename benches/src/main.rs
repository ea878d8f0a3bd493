//! Times the guard beside its peers and a bare service, in one run.
//!
//! ```sh
//! cargo run --release --manifest-path benches/Cargo.toml [-- PART_OF_A_TITLE]
//! ```
//!
//! A full stop ends a title, so `"HTTP hit."` runs that one alone. `ONLY=floor,tower-stampede`
//! picks contenders.

mod grpc;
mod harness;
mod http;
mod keyed;
mod workload;

fn main() {
    let filter = std::env::args().nth(1).unwrap_or_default().to_lowercase();
    let mut races = http::races()
        .into_iter()
        .chain(grpc::races())
        .chain(keyed::races())
        .filter(|race| format!("{}.", race.title.to_lowercase()).contains(&filter))
        .peekable();
    assert!(races.peek().is_some(), "no benchmark has {filter:?} in its title");
    races.for_each(|race| race.run());
}
