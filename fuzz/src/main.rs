//! Feeds every parser that the crate has, mostly through its public interface. An input's first
//! byte picks the target, and `seeds/` has an example for each.

#![no_main]

mod exchange;
mod options;
mod records;
#[path = "../../src/redis/scripts.rs"]
#[expect(dead_code, reason = "only its decoders are called")]
mod scripts;

// For `scripts`, which has no public way in but a Redis connection.
use tower_stampede::tier;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    match input {
        [b'H', switches, text @ ..] => run(exchange::http(*switches, text)),
        [b'G', text @ ..] => run(exchange::grpc(text)),
        [b'R', protocol, record @ ..] => run(records::read(*protocol, record)),
        [b'O', text @ ..] => run(options::parse(text)),
        [b'E', message @ ..] => _ = scripts::Event::parse(message),
        _ => {}
    }
});

/// On paused time, so that a request that hangs fails at once.
fn run(target: impl Future<Output = ()>) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let day = std::time::Duration::from_secs(86_400);
    runtime.block_on(async { tokio::time::timeout(day, target).await }).expect("a request hangs");
}
