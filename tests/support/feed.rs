//! Bodies that are made as they are read, and whose every byte can be checked.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::time::sleep;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// A prime, so that no two chunks of a usual size are alike.
const PERIOD: usize = 251;

/// The `length` bytes from `offset` of every feed.
pub fn bytes_at(offset: usize, length: usize) -> Bytes {
    let period: Vec<_> = (0..PERIOD).map(|at| ((offset + at) % PERIOD) as u8).collect();
    let mut bytes = period.repeat(length.div_ceil(PERIOD));
    bytes.truncate(length);
    bytes.into()
}

/// Makes bodies, and counts what they do.
#[derive(Clone, Default)]
pub struct Feeds(Arc<Counts>);

#[derive(Default)]
struct Counts {
    sent: AtomicUsize,
    open: AtomicUsize,
    most_open: AtomicUsize,
}

struct Open(Arc<Counts>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, SeqCst);
    }
}

impl Feeds {
    /// A body of unknown length, with `pause` before each chunk.
    pub fn body(&self, length: usize, chunk: usize, pause: Duration) -> Body {
        self.0.most_open.fetch_max(self.0.open.fetch_add(1, SeqCst) + 1, SeqCst);
        let next = move |(offset, open): (usize, Open)| async move {
            let size = Some(chunk.min(length - offset)).filter(|size| *size > 0)?;
            if !pause.is_zero() {
                sleep(pause).await;
            }
            open.0.sent.fetch_add(size, SeqCst);
            Some((Ok::<_, Infallible>(bytes_at(offset, size)), (offset + size, open)))
        };
        Body::from_stream(futures_util::stream::unfold((0, Open(self.0.clone())), next))
    }

    pub fn sent(&self) -> usize {
        self.0.sent.load(SeqCst)
    }

    pub fn open(&self) -> usize {
        self.0.open.load(SeqCst)
    }

    pub fn most_open(&self) -> usize {
        self.0.most_open.load(SeqCst)
    }
}

/// Reads a feed to its end at `rate` bytes a second, if there is one, and checks each byte. Gives its
/// length, or the error that it ended in.
pub async fn drain<B>(mut body: B, rate: Option<usize>) -> Result<usize, String>
where
    B: BodyExt<Data = Bytes, Error: ToString> + Unpin,
{
    let mut offset = 0;
    while let Some(frame) = body.frame().await.map(|it| it.map_err(|error| error.to_string())) {
        let data = frame?.into_data().unwrap_or_default();
        assert!(data == bytes_at(offset, data.len()), "wrong bytes at {offset}");
        offset += data.len();
        if let Some(rate) = rate {
            sleep(Duration::from_secs_f64(data.len() as f64 / rate as f64)).await;
        }
    }
    Ok(offset)
}
