//! Takes a purge to the store, to the shared tier, and to the entries that were built from this guard's.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{join, join_all};

use super::context::Context;
use crate::error::InvalidateError;
use crate::label::{Label, Purging, Selector, Severity};
use crate::protocol::Protocol;

impl<P: Protocol> Context<P> {
    /// Begins a purge that has been through `hops` other guards. Unless it is done at once, the
    /// future tells when and how it has ended. It goes on if that is dropped.
    pub(super) fn purge(
        self: &Arc<Self>,
        selector: &Selector<P::Key>,
        severity: Severity,
        hops: u8,
    ) -> Option<Purging> {
        let Some(tier) = &self.tier else {
            return self.purge_here(selector, severity, hops, false);
        };
        let ((selectors, send), context) = (tier.purge(selector, severity), self.clone());
        let purge_here = move || {
            all(Vec::from_iter(
                selectors.iter().filter_map(|it| context.purge_here(it, severity, hops, false)),
            ))
        };
        let first = purge_here();
        let task = tokio::spawn(async move {
            let (sent, first) = join(send, first).await;
            // The second purge removes what was read from the tier before the first arrived there.
            let second = purge_here().await;
            sent.map_err(InvalidateError::local_only).and(first).and(second)
        });
        Some(task.map(|sent| sent.map_err(InvalidateError::local_only)?).boxed())
    }

    pub(super) fn purge_here(
        self: &Arc<Self>,
        selector: &Selector<P::Key>,
        severity: Severity,
        hops: u8,
        is_from_tier: bool,
    ) -> Option<Purging> {
        let pass_on = move |context: &Self, selector: &_| {
            context.source.pass_on(
                selector,
                |key| context.store.hash(key),
                severity,
                hops,
                is_from_tier,
            )
        };
        let (sweep, mut passed_on) =
            (self.store.purge(selector, severity), pass_on(self, selector));
        if let Some(sweep) = sweep {
            // An entry may be built from one that a large purge has yet to reach.
            let (context, selector) = (self.clone(), selector.clone());
            passed_on.push(sweep.then(move |()| all(pass_on(&context, &selector))).boxed());
        }
        (!passed_on.is_empty()).then(|| all(passed_on).boxed())
    }

    /// Purges what was built from the entry that an insert has replaced.
    pub(super) fn purge_dependents_of(&self, key: u64, labels: &[Label]) {
        let selectors =
            labels.iter().take(1).cloned().map(Selector::Label).chain([Selector::Key(key)]);
        let rest = selectors
            .flat_map(|it| self.source.pass_on(&it, |key| *key, Severity::Remove, 0, false));
        rest.for_each(|rest| drop(tokio::spawn(rest)));
    }
}

pub(super) fn all(purges: Vec<Purging>) -> impl Future<Output = Result<(), InvalidateError>> {
    join_all(purges).map(Result::from_iter)
}
