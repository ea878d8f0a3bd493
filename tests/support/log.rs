//! What is logged while a test runs.

use std::io::Write;
use std::sync::{Arc, Mutex};

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub async fn lines_during(work: impl Future) -> Vec<String> {
    let log = Log::default();
    let writer = log.clone();
    let _subscriber = crate::subscriber::set(
        tracing_subscriber::fmt().with_writer(move || writer.clone()).finish(),
    );
    work.await;
    str::from_utf8(&log.0.lock().unwrap()).unwrap().lines().map(str::to_owned).collect()
}
