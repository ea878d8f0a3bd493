//! The invalidation that a call which is not guarded may cause.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, StatusCode};
use tokio::runtime::Handle;

use super::{Grpc, conclusion_of, wire};
use crate::engine::Engine;
use crate::http::bypass::Invalidates;
use crate::http::dialect::Conclusion;
use crate::http::response::groups_to_invalidate;
use crate::label::{Label, Selector, Severity};

/// A call in flight. If it fails or its caller leaves, it may still have written, so its method's tags
/// are invalidated when it is dropped.
pub(super) struct Write {
    pub engine: Engine<Grpc>,
    pub tags: Vec<Label>,
}

impl Write {
    fn purge(&mut self) -> Option<BoxFuture<'static, ()>> {
        let purges = Vec::from_iter(self.tags.drain(..).map(Selector::Label));
        (!purges.is_empty()).then_some(())?;
        Some(self.engine.purge(&purges, Severity::Remove)?.map(drop).boxed())
    }
}

impl Invalidates for Write {
    fn invalidate(
        mut self: Box<Self>,
        _: StatusCode,
        response: &HeaderMap,
    ) -> Option<BoxFuture<'static, ()>> {
        if wire::code(response).is_some_and(|code| conclusion_of(code) == Conclusion::Rejected) {
            self.tags.clear();
        }
        // A client's calls have no host, and servers may each have their own, so the tags reach all.
        self.tags.extend(groups_to_invalidate(response).iter().map(|group| Label::tag(group)));
        self.purge()
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        if let Ok(runtime) = Handle::try_current() {
            self.purge().map(|rest| runtime.spawn(rest));
        }
    }
}
