//! The table and the chart.

use std::ops::Range;
use std::time::Duration;

use crate::site::Defence;

const COLUMNS: u32 = 24;
const COLUMN_TIME: Duration = Duration::from_millis(50);
const ROWS: usize = 5;
const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// What one crowd saw and caused.
pub struct Scene {
    pub name: &'static str,
    /// Shortest first.
    pub latencies: Vec<Duration>,
    /// When each origin call ran.
    pub calls: Vec<Range<Duration>>,
}

impl Scene {
    fn percentile(&self, percent: usize) -> String {
        let latency = self.latencies[(self.latencies.len() - 1) * percent / 100];
        format!("{:.1} ms", latency.as_secs_f64() * 1e3)
    }

    /// The origin calls in progress in each column of the chart.
    fn load(&self) -> Vec<usize> {
        let running = |at| self.calls.iter().filter(|call| call.contains(&at)).count();
        (1..=COLUMNS).map(|column| running(COLUMN_TIME * column)).collect()
    }
}

pub fn print(without: &[Scene], with: &[Scene]) {
    for (without, with) in without.iter().zip(with) {
        let row = |name: &str, cell: &dyn Fn(&Scene) -> String| {
            println!("  {name:<14}{:>24}   {:>24}", cell(without), cell(with));
        };
        println!("\n{:<16}{:>24}   {:>24}", without.name, Defence::PlainCache, Defence::Guard);
        row("origin calls", &|scene| scene.calls.len().to_string());
        row("p50", &|scene| scene.percentile(50));
        row("p99", &|scene| scene.percentile(99));

        let peak = without.load().into_iter().chain(with.load()).max().unwrap_or(0).max(1);
        println!();
        for level in (0..ROWS).rev() {
            let name = match ROWS - level {
                1 => format!("calls {peak:>7}"),
                2 => "in progress".to_owned(),
                ROWS => format!("{:>13}", 0),
                _ => String::new(),
            };
            row(&name, &|scene| {
                scene.load().into_iter().map(|calls| bar(calls, peak, level)).collect()
            });
        }
        row("", &|_| format!("0 s{:>21}", format!("{} s", (COLUMN_TIME * COLUMNS).as_secs_f64())));
    }
}

/// One cell of a bar. It rounds up, so that a single call shows.
fn bar(calls: usize, peak: usize, level: usize) -> char {
    EIGHTHS[(calls * ROWS * 8).div_ceil(peak).saturating_sub(level * 8).min(8)]
}
