//! Whatever a body and its readers do, each reader gets the exact bytes or an error.

use std::time::Duration;

use axum::body::Body;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{sleep, timeout};

use crate::feed::*;
use crate::site::*;

const CAPACITY: usize = MIB;
const LARGEST_CHUNK: usize = 20 * KIB;
const READERS: usize = 12;

/// What a URL gives every call.
#[derive(Clone)]
struct Page {
    chunks: Vec<(usize, Duration)>,
    is_declared: bool,
    breaks: bool,
}

impl Page {
    fn random(rng: &mut StdRng) -> Self {
        let (count, largest) = (rng.random_range(0..40), rng.random_range(1..=LARGEST_CHUNK));
        let chunks = (0..count).map(|_| (rng.random_range(0..=largest), pause(rng, 6))).collect();
        Self { chunks, is_declared: rng.random(), breaks: rng.random_ratio(1, 5) }
    }

    fn length(&self) -> usize {
        self.chunks.iter().map(|(size, _)| size).sum()
    }

    fn response(&self) -> http::Response<Body> {
        let mut offset = 0;
        let chunks = stream::iter(self.chunks.clone()).then(move |(size, pause)| {
            offset += size;
            async move {
                if !pause.is_zero() {
                    sleep(pause).await;
                }
                Ok(bytes_at(offset - size, size))
            }
        });
        let body =
            Body::from_stream(chunks.chain(stream::iter(self.breaks.then_some(Err("a break")))));
        response(
            200,
            &[("content-length", &*self.length().to_string())][..self.is_declared.into()],
            body,
        )
    }
}

/// Mostly none, and now and then up to `longest` seconds.
fn pause(rng: &mut StdRng, longest: u64) -> Duration {
    Duration::from_millis(match rng.random_range(0..50) {
        0 => rng.random_range(0..longest * 1000),
        1..20 => rng.random_range(0..100),
        _ => 0,
    })
}

async fn read(site: &Site, number: usize, page: &Page, mut rng: StdRng) {
    sleep(pause(&mut rng, 8) + pause(&mut rng, 8)).await;
    let (stalls, leaves) = (rng.random_ratio(1, 3), rng.random_ratio(1, 5));
    let response = site.open(request(&format!("/{number}"), &[])).await;
    if response.status() != 200 {
        return assert!(page.breaks, "a sound page gave {}", response.status());
    }
    let (mut body, mut offset) = (response.into_body(), 0);
    while let Some(frame) = body.frame().await {
        let data = match frame {
            Ok(frame) => frame.into_data().unwrap(),
            Err(error) if error.to_string().contains("stalled") => return assert!(stalls),
            Err(error) => return assert!(page.breaks, "{error}"),
        };
        assert!(data == bytes_at(offset, data.len()), "wrong bytes at {offset}");
        offset += data.len();
        // Each call may have one chunk that no rule has been asked about.
        let held = site.guard.stats().bytes.unwrap();
        assert!(held <= CAPACITY + READERS * LARGEST_CHUNK, "{held} bytes");
        if leaves && rng.random_ratio(1, 10) {
            return;
        } else if stalls {
            sleep(pause(&mut rng, 60)).await;
        }
    }
    assert!(offset == page.length() && !page.breaks, "it ended at {offset}");
}

#[test]
fn every_reader_gets_the_exact_bytes_or_an_error() {
    for seed in 0..400 {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        println!("seed {seed}");
        runtime.unwrap().block_on(async {
            let mut rng = StdRng::seed_from_u64(seed);
            let pages = Vec::from_iter((0..rng.random_range(1..8)).map(|_| Page::random(&mut rng)));
            let of_site = pages.clone();
            let site = Site::new(readme().capacity(CAPACITY).seed(seed), move |_, request| {
                of_site[request.uri.path()[1..].parse::<usize>().unwrap()].response()
            });
            let readers = pages.iter().enumerate().cycle().take(READERS);
            let readers =
                readers.map(|(number, page)| read(&site, number, page, StdRng::from_rng(&mut rng)));
            timeout(secs(3600), join_all(readers)).await.expect("a reader hung");
            sleep(secs(3600)).await;
            assert_eq!(site.guard.stats().bytes, Some(0));
        });
    }
}
