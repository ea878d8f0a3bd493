//! A body that has arrived whole, and that counts against the budget for as long as anyone holds it.

use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;
use http::HeaderMap;

use crate::memory::Charge;
use crate::sync::lock;

pub(crate) struct Whole {
    pub data: Bytes,
    pub trailers: Option<HeaderMap>,
    pub cover: Cover,
}

impl Whole {
    /// Makes the chunks one allocation, which pins no read buffer.
    pub(super) fn of(chunks: &mut [Bytes], trailers: Option<&HeaderMap>, budget: &Charge) -> Self {
        let data = match chunks {
            // A handler's own buffer is taken over, with no copy.
            [only] => Vec::from(std::mem::take(only)),
            chunks => chunks.concat(),
        };
        // An allocator may keep a page or more of a large buffer that is shrunk to a sliver.
        let is_sliver = data.len() < data.capacity() / 2;
        let mut data =
            Bytes::from(if is_sliver { Box::from(&*data) } else { data.into_boxed_slice() });
        let cover = Cover::over(&mut data, budget);
        Self { data, trailers: trailers.cloned(), cover }
    }
}

/// Says that an entry's weight covers some bytes. Once it is dropped they are charged as a buffer, until
/// their last reader lets go.
#[derive(Default)]
pub(crate) struct Cover(Weak<Covered>);

struct Covered {
    data: Bytes,
    charge: Mutex<Charge>,
}

struct Owner(Arc<Covered>);

impl Cover {
    /// Small bodies are left as they are, since a socket's buffer takes them at once.
    pub fn over(data: &mut Bytes, budget: &Charge) -> Self {
        if data.len() <= Charge::SMALL {
            return Self::default();
        }
        let covered =
            Arc::new(Covered { data: std::mem::take(data), charge: budget.another().into() });
        let cover = Self(Arc::downgrade(&covered));
        *data = Bytes::from_owner(Owner(covered));
        cover
    }
}

impl Drop for Cover {
    fn drop(&mut self) {
        self.0.upgrade().inspect(|it| lock(&it.charge).pin(it.data.len()));
    }
}

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.0.data
    }
}
