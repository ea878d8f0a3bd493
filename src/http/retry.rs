//! When a shared call may have gone wrong for lack of something that its leader had.

use std::any::Any;

use http::request::Parts;
use http::{HeaderMap, StatusCode};
use tokio::sync::oneshot;

use super::request::{Admitted, Audience, KeyedRequest};
use super::response::{Judgement, Vary};
use crate::engine::LeaderGuard;
use crate::observe::Reason;

/// How much of its leader's request a shared call is missing. Each level includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Lack {
    Nothing,
    /// Nobody can tell whether the caller had any task-locals.
    TaskLocals,
    /// Something was taken off or replaced.
    Parts,
    /// `public` took cookies or credentials off.
    Credentials,
}

/// The request extension by which an adapter vouches for the service that it calls.
#[derive(Clone)]
pub(super) struct ReadsNoTaskLocals;

pub(super) enum Step {
    Proceed,
    /// The leader sends its own request, and how that goes decides whether the key is shared.
    Retry,
    /// The key is not shared, and the leader sends its own request.
    GoAlone(Reason),
    /// The leader keeps its answer, since its request may have had an effect. Later ones go whole.
    SendOthersWhole,
}

impl Lack {
    pub fn of_task_locals(request: &Parts, are_carried: bool) -> Self {
        let are_missed = !are_carried && request.extensions.get::<ReadsNoTaskLocals>().is_none();
        if are_missed { Self::TaskLocals } else { Self::Nothing }
    }

    pub fn of_parts(admitted: Admitted) -> Self {
        if admitted.hides_credentials() { Self::Credentials } else { Self::Parts }
    }

    /// What follows from the response to a shared call that lacked this. `rule` is the `Vary` that
    /// the call was made under.
    pub fn next_step(
        self,
        request: &KeyedRequest,
        judgement: &Judgement,
        status: StatusCode,
        headers: &HeaderMap,
        rule: Option<&Vary>,
    ) -> Step {
        let varies_by_what_it_lacked = || {
            let Ok(Some(vary)) = Vary::of(headers) else { return false };
            request.variant_key(&vary)
                != request.variant_key_of(&request.shared_head(rule, false, |_| {}), &vary)
        };
        let lacks_identity = self == Self::Credentials || request.audience == Audience::Strangers;
        match judgement {
            Judgement::Shareable(_)
                if status.is_redirection()
                    && request.rules.target.query.is_redirect_to_itself(&request.head, headers) =>
            {
                Step::GoAlone(Reason::Caller)
            }
            // Many apps hide a page from those who may not see it.
            Judgement::Shareable(_) if status == StatusCode::NOT_FOUND && lacks_identity => {
                Step::Retry
            }
            Judgement::Shareable(_) => Step::Proceed,
            Judgement::Unshareable(reason)
                if self == Self::Credentials || varies_by_what_it_lacked() =>
            {
                Step::GoAlone(*reason)
            }
            Judgement::Unshareable(_) => Step::Proceed,
            _ if self.explains(status) => Step::Retry,
            Judgement::Rejected if varies_by_what_it_lacked() => Step::GoAlone(Reason::Status),
            Judgement::Rejected if self >= Self::Parts => Step::SendOthersWhole,
            Judgement::Rejected | Judgement::Failure(_) => Step::Proceed,
        }
    }

    /// Whether it may be the cause of a rejection or a failure with this status.
    fn explains(self, status: StatusCode) -> bool {
        match status.as_u16() {
            401 | 403 | 500 => self >= Self::TaskLocals,
            400 | 429 => self >= Self::Parts,
            501.. | 408 => false,
            // A redirect to a login page is among these.
            _ => self == Self::Credentials,
        }
    }

    pub fn explains_panic(self, payload: &(dyn Any + Send)) -> bool {
        let message = payload
            .downcast_ref::<&str>()
            .copied()
            .or(payload.downcast_ref::<String>().map(String::as_str));
        let is_of_task_local =
            message.is_some_and(|it| it.contains("task-local") || it.contains("AccessError"));
        self >= if is_of_task_local { Self::TaskLocals } else { Self::Parts }
    }
}

/// How the leader's own request went.
#[derive(Clone, Copy)]
pub(super) enum OwnResult {
    Succeeded,
    Rejected,
    Failed,
}

/// The leader's duty to tell the shared call how its own request went.
pub(super) struct Retry {
    pub sender: oneshot::Sender<OwnResult>,
    pub _leader: LeaderGuard,
}
