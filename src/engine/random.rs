use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::sync::{Mutex, lock};

/// The source of jitter and early refreshes. Unseeded, threads share nothing.
pub(crate) struct Random(Option<Box<Mutex<StdRng>>>);

impl Random {
    pub fn new(seed: Option<u64>) -> Self {
        Self(seed.map(|seed| Box::new(Mutex::new(StdRng::seed_from_u64(seed)))))
    }

    /// A number in `[0, 1)`.
    pub fn draw(&self) -> f64 {
        self.0.as_ref().map_or_else(rand::random, |seeded| lock(seeded).random())
    }
}

/// A hasher with a secret key, so that clients cannot choose keys that collide.
pub(crate) fn secret_hasher() -> ahash::RandomState {
    let [a, b, c, d] = rand::random();
    ahash::RandomState::with_seeds(a, b, c, d)
}
