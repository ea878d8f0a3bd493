//! A layer's key rules. Layers over one store may each have their own.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::cookies::CookieRules;
use super::extensions::ExtensionRules;
use super::filter::Filter;
use super::headers::HeaderRules;
use super::target::TargetRules;
use crate::http::response::PrivateMarker;

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Mode {
    #[default]
    Default,
    Public,
    TrustVary,
    /// Every part is keyed, but for the neutral headers.
    Client,
}

#[derive(Clone, Default)]
#[expect(missing_debug_implementations, reason = "unnameable by users")]
pub struct KeyRules {
    pub(crate) filter: Filter,
    pub(crate) target: TargetRules,
    pub(crate) headers: HeaderRules,
    pub(crate) cookies: CookieRules,
    pub(crate) extensions: ExtensionRules,
    /// Whether the user has said that keys tell every user apart.
    pub(crate) is_private: bool,
    pub(crate) private_marker: Option<PrivateMarker>,
    /// The options that were set, by which two layers' rules are compared.
    options: Vec<KeyOption>,
    /// Keeps these rules' entries apart from those of other rules on the same store.
    pub(crate) scope: Option<u64>,
}

/// What an option does to the set of requests that share a response.
#[derive(Clone, Copy, Hash, PartialEq)]
pub(crate) enum Effect {
    Widens,
    Narrows,
}

#[derive(Clone, PartialEq)]
struct KeyOption {
    effect: Effect,
    name: &'static str,
    argument: String,
    /// Tells apart two closures from one place in the source.
    closure: usize,
}

impl KeyRules {
    #[inline]
    pub(crate) fn mode(&self) -> Mode {
        self.target.query.mode
    }

    pub(crate) fn record(
        &mut self,
        effect: Effect,
        name: &'static str,
        argument: &str,
        closure: usize,
    ) {
        self.options.push(KeyOption {
            effect,
            name,
            argument: argument.trim().to_ascii_lowercase(),
            closure,
        });
    }

    /// Works out what follows from the options. Every derived layer's rules get a scope, which is the
    /// same on every node. So do public ones, since earlier releases stored under the plain keys.
    pub(crate) fn complete(&mut self, is_derived: bool) {
        let ignores = |name| self.headers.ignored.iter().any(|it| !it.is_open && it.matches(name));
        self.cookies.ignores_header = ignores(b"cookie");
        let ignores_identity =
            self.mode() != Mode::Public && (ignores(b"cookie") || ignores(b"authorization"));
        let keys_on_cookies = !self.cookies.keyed.is_empty() || self.headers.keys_on("cookie");
        let has_additions = !self.target.additions.is_empty();
        self.extensions.allows_unknown =
            ignores_identity || (has_additions && self.mode() != Mode::Public);
        self.extensions.allows_sessions =
            ignores_identity || (self.extensions.allows_unknown && keys_on_cookies);

        let mut hasher = DefaultHasher::new();
        self.options.iter().for_each(|it| (it.name, &it.argument).hash(&mut hasher));
        self.scope = (is_derived || self.mode() == Mode::Public).then(|| hasher.finish());
    }

    /// The options, in a form that no change of their order or of a closure's place alters.
    #[cfg(feature = "tier")]
    pub(crate) fn describe(&self) -> Vec<u8> {
        let line = |it: &KeyOption| {
            format!("{} {}\n", it.name, if it.closure == 0 { &it.argument } else { "" })
        };
        let mut lines: Vec<_> = self.options.iter().map(line).collect();
        lines.sort_unstable();
        lines.dedup();
        lines.concat().into_bytes()
    }

    /// Whether requests that these rules take for equal are also equal under `inner`.
    pub(crate) fn are_as_strict_as(&self, inner: &Self) -> bool {
        let are_within = |some: &Self, effect, all: &Self| {
            some.options.iter().filter(|it| it.effect == effect).all(|it| all.options.contains(it))
        };
        are_within(self, Effect::Widens, inner) && are_within(inner, Effect::Narrows, self)
    }
}
