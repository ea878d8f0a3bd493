//! The options that say what is in the key. A derived layer can change them too.

use std::any::type_name;
use std::panic::Location;
use std::sync::Arc;

use http::HeaderName;
use http::request::Parts;

use crate::builder::{Builder, Derived};
use crate::http::Http;
use crate::http::dialect::{Dialect, Web};
use crate::http::request::{
    Effect, Extractor, HeaderRole, HiddenExtension, KeyRules, Mode, NamePattern, Names, PathPattern,
};
use crate::protocol::Sealed;

/// What has the key options of HTTP and gRPC: the builder of such a guard, or of a derived layer.
pub trait KeyOptions: Sealed {
    #[doc(hidden)]
    fn key_rules(&mut self) -> &mut KeyRules;
}

/// What has the key options of HTTP alone.
pub trait UrlOptions: KeyOptions {}

impl<D: Dialect> KeyOptions for Http<D> {
    fn key_rules(&mut self) -> &mut KeyRules {
        Arc::make_mut(&mut self.key_rules)
    }
}

impl<D: Dialect> Sealed for Derived<Http<D>> {}

impl<D: Dialect> KeyOptions for Derived<Http<D>> {
    fn key_rules(&mut self) -> &mut KeyRules {
        Arc::make_mut(&mut self.scope)
    }
}

impl<D: Web> UrlOptions for Http<D> {}

impl<D: Web> UrlOptions for Derived<Http<D>> {}

/// # The key, for HTTP and gRPC
///
/// For gRPC, headers are metadata. An option that takes [`Names`] takes one or a list, in any letter
/// case, and a final `*` stands for any ending.
impl<T: KeyOptions> Builder<T> {
    /// Declares that responses are the same for everyone, so that all visitors share one.
    ///
    /// Cookies, credentials, `Accept`, `Accept-Language`, unknown headers and `utm_*` parameters
    /// are taken off: they are out of the key, and the handler does not see them. The client's
    /// address is a stranger's. A header that `Vary` or [`key_on_header`](Self::key_on_header)
    /// names stays.
    ///
    /// If the answer is then not for sharing, as a redirect to a login page is not, a caller whose
    /// cookies or credentials were taken off sends its own request after all.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use axum::{Router, routing::get};
    /// # use tower_stampede::StampedeGuardLayer;
    /// let guard = StampedeGuardLayer::http().ttl(Duration::from_secs(60)).public().build();
    /// let app: Router = Router::new().route("/", get(async || "today's offers")).layer(guard);
    /// ```
    pub fn public(self) -> Self {
        self.set_mode("public", Mode::Public)
    }

    /// Declares that the key tells every user apart, which makes this a private cache (RFC 9111) for each.
    ///
    /// It keys on `Authorization`; name a session with `key_on_cookie` or [`add_to_key`](Self::add_to_key).
    /// For a request that names a user, `private` responses are kept and `no-cache` ones are revalidated by
    /// one call. Every response is marked `private` for the caches downstream, and loses its
    /// `Cache-Groups` and targeted fields.
    ///
    /// ```
    /// # use tower_stampede::StampedeGuardLayer;
    /// # let guard = StampedeGuardLayer::http().build();
    /// let per_user = guard.derive().private().key_on_cookie("session").build();
    /// ```
    pub fn private(mut self) -> Self {
        let rules = self.target.key_rules();
        rules.record(Effect::Widens, "private", "", 0);
        rules.is_private = true;
        self.key_on_header("authorization").refuse_private_by_vary()
    }

    /// Adds to the key what tells callers apart, such as a user in an extension. A request for which
    /// it gives `None` bypasses, so never put a default in its place.
    ///
    /// The part is owned text or bytes. Whatever of the request it reads stays in the shared call.
    /// With this option, extensions of unknown types no longer make a request bypass, so it must cover
    /// all that they say of the caller. Cookies and credentials still do, unless another option says
    /// what to do with those.
    ///
    /// ```
    /// # use tower_stampede::StampedeGuardLayer;
    /// #[derive(Clone)]
    /// struct Tenant(u64);
    ///
    /// let guard = StampedeGuardLayer::http()
    ///     .add_to_key(|request| request.extensions.get::<Tenant>().map(|tenant| tenant.0.to_string()))
    ///     .build();
    /// ```
    #[track_caller]
    pub fn add_to_key<K: AsRef<[u8]>>(
        mut self,
        of: impl Fn(&Parts) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        let extractor = self.extractor("add_to_key", &[Effect::Narrows], of);
        self.target.key_rules().target.additions.push(extractor);
        self
    }

    /// Makes headers part of the key. With `Authorization` or `Cookie`, such requests are then
    /// cached per caller instead of bypassing.
    pub fn key_on_header<F>(self, names: impl Names<F>) -> Self {
        self.add_names("key_on_header", Effect::Narrows, names, header_pattern, |it| {
            &mut it.headers.keyed
        })
    }

    /// Leaves headers out of the key, and lets them cause no bypass. They are still sent with the
    /// shared call, so responses must not depend on them, unless they say so in `Vary`.
    ///
    /// For pages that are the same for everyone, [`public`](Self::public) is safer. A `*` never
    /// covers cookies or credentials, and [`key_on_header`](Self::key_on_header) outranks this.
    pub fn ignore_header<F>(self, names: impl Names<F>) -> Self {
        self.add_names("ignore_header", Effect::Widens, names, header_pattern, |it| {
            &mut it.headers.ignored
        })
    }

    /// Declares that the request extension `E` is the same for everyone, as an app's settings are.
    /// It then causes no bypass, and the shared call has it.
    pub fn ignore_extension<E: Send + Sync + 'static>(mut self) -> Self {
        let rules = self.target.key_rules();
        rules.record(Effect::Widens, "ignore_extension", type_name::<E>(), 0);
        rules.extensions.hidden.retain(|hidden| hidden.name != type_name::<E>());
        rules.extensions.ignored.push(type_name::<E>());
        self
    }

    /// Takes the request extension `E` off the shared call, so that it causes no bypass. This is the
    /// safe choice for a session.
    ///
    /// A handler that needs it fails, and its caller then sends its own request, which is not shared.
    /// One that takes an `Option` of it answers everyone as it answers those who have none.
    ///
    /// ```
    /// # use tower_stampede::StampedeGuardLayer;
    /// #[derive(Clone)]
    /// struct Visitor(u64);
    ///
    /// let guard = StampedeGuardLayer::http().hide_extension::<Visitor>().build();
    /// ```
    pub fn hide_extension<E: Send + Sync + 'static>(mut self) -> Self {
        let rules = self.target.key_rules();
        rules.record(Effect::Widens, "hide_extension", type_name::<E>(), 0);
        rules.extensions.hidden.push(HiddenExtension::of::<E>());
        self
    }

    /// Guards only the requests that pass `test`.
    #[track_caller]
    pub fn only_if(mut self, test: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        let (rules, test) = (self.target.key_rules(), Arc::new(test));
        rules.record(
            Effect::Narrows,
            "only_if",
            &Location::caller().to_string(),
            Arc::as_ptr(&test).addr(),
        );
        rules.filter.predicates.push(test);
        self
    }

    pub(in crate::http) fn set_mode(mut self, option: &'static str, mode: Mode) -> Self {
        let rules = self.target.key_rules();
        rules.record(Effect::Widens, option, "", 0);
        rules.target.query.mode = mode;
        self.refuse_private_by_vary()
    }

    fn refuse_private_by_vary(mut self) -> Self {
        let rules = self.target.key_rules();
        if rules.is_private && rules.mode() == Mode::TrustVary {
            self.reject(
                "private",
                "under `trust_vary` a session cookie is not in the key, so users would share pages",
            );
        }
        self
    }

    fn add_names<F, V>(
        mut self,
        option: &'static str,
        effect: Effect,
        names: impl Names<F>,
        parse: impl Fn(&str) -> Result<V, String>,
        list: impl FnOnce(&mut KeyRules) -> &mut Vec<V>,
    ) -> Self {
        let names = names.into_names();
        let (parsed, rules) = (self.parse_all(option, &names, parse), self.target.key_rules());
        // An allow-list has its effect even when it is empty, and more with each name that it lacks.
        let arguments = if option.starts_with("only_") { vec![names.join(" ")] } else { names };
        arguments.iter().for_each(|name| rules.record(effect, option, name, 0));
        list(rules).extend(parsed);
        self
    }

    #[track_caller]
    fn extractor<K: AsRef<[u8]>>(
        &mut self,
        option: &'static str,
        effects: &[Effect],
        of: impl Fn(&Parts) -> Option<K> + Send + Sync + 'static,
    ) -> Extractor {
        let extractor: Extractor = Arc::new(move |request, key| {
            of(request).map(|part| key.extend_from_slice(part.as_ref())).is_some()
        });
        let place = Location::caller().to_string();
        for effect in effects {
            self.target.key_rules().record(*effect, option, &place, Arc::as_ptr(&extractor).addr());
        }
        extractor
    }
}

/// # The key, for HTTP alone
impl<T: UrlOptions> Builder<T> {
    /// Guards only these paths and those below them.
    ///
    /// Paths are whole, as clients send them, and match by segment in any letter case: `/api`
    /// covers `/api/items` and not `/apiary`. `{id}` or `*` stands for any one segment.
    pub fn only_paths<F>(self, paths: impl Names<F>) -> Self {
        self.add_names("only_paths", Effect::Narrows, paths, PathPattern::parse, |it| {
            it.filter.only.get_or_insert_default()
        })
    }

    /// Never guards these paths or those below them. They match as in
    /// [`only_paths`](Self::only_paths).
    pub fn skip_paths<F>(self, paths: impl Names<F>) -> Self {
        self.add_names("skip_paths", Effect::Narrows, paths, PathPattern::parse, |it| {
            &mut it.filter.skipped
        })
    }

    /// Replaces the path and query in the key. A request for which it gives `None` bypasses.
    ///
    /// The host, the prefix of a nested router and the header rules still apply. Where the result
    /// is a path, such as a canonical one, invalidating that path finds the entry too.
    #[track_caller]
    pub fn replace_path_in_key<K: AsRef<[u8]>>(
        mut self,
        of: impl Fn(&Parts) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        let extractor =
            self.extractor("replace_path_in_key", &[Effect::Widens, Effect::Narrows], of);
        self.target.key_rules().target.replacement = Some(extractor);
        self
    }

    /// Makes cookies part of the key.
    ///
    /// A request with any other cookie that the guard does not know still bypasses, since that one
    /// may be its session. Under [`public`](Self::public) the others are taken off instead.
    pub fn key_on_cookie<F>(self, names: impl Names<F>) -> Self {
        self.add_names("key_on_cookie", Effect::Narrows, names, NamePattern::parse, |it| {
            &mut it.cookies.keyed
        })
    }

    /// Takes cookies off, as those of analytics are by default. They are out of the key and cause no
    /// bypass, and the shared call goes without them.
    pub fn ignore_cookie<F>(self, names: impl Names<F>) -> Self {
        self.add_names("ignore_cookie", Effect::Widens, names, NamePattern::parse, |it| {
            &mut it.cookies.ignored
        })
    }

    /// Takes query parameters off, such as `utm_*`, as click ids are by default. They are out of the
    /// key, and the shared call goes without them.
    pub fn ignore_query_param<F>(self, names: impl Names<F>) -> Self {
        self.add_names("ignore_query_param", Effect::Widens, names, NamePattern::parse, |it| {
            &mut it.target.query.ignored
        })
    }

    /// Takes off every query parameter but these.
    ///
    /// ```
    /// # use tower_stampede::StampedeGuardLayer;
    /// let guard = StampedeGuardLayer::http().only_query_params(["q", "page", "filter_*"]).build();
    /// ```
    pub fn only_query_params<F>(self, names: impl Names<F>) -> Self {
        self.add_names("only_query_params", Effect::Widens, names, NamePattern::parse, |it| {
            it.target.query.only.get_or_insert_default()
        })
    }

    /// Keeps query parameters that would be taken off, such as a click id that the handler reads.
    pub fn key_on_query_param<F>(self, names: impl Names<F>) -> Self {
        self.add_names("key_on_query_param", Effect::Narrows, names, NamePattern::parse, |it| {
            &mut it.target.query.keyed
        })
    }

    /// Follows plain RFC 9111, for an origin that says in `Vary` and `Cache-Control` how its
    /// responses differ. It takes the place of [`public`](Self::public).
    ///
    /// Nothing is taken off unasked, only `Vary` and the `key_on` options separate callers, and
    /// cookies cause no bypass. So a page that depends on a session must say `private` or
    /// `Vary: Cookie`. A response to a request with `Authorization` is shared if it is marked
    /// `public`, `s-maxage` or `must-revalidate`. Errors that state a lifetime are kept.
    pub fn trust_vary(self) -> Self {
        self.set_mode("trust_vary", Mode::TrustVary)
    }
}

fn header_pattern(text: &str) -> Result<NamePattern, String> {
    let (pattern, start) = (NamePattern::parse(text)?, text.trim().trim_end_matches('*'));
    match start.parse::<HeaderName>() {
        Err(_) if !start.is_empty() => Err(format!("{text:?} is not the name of a header")),
        Ok(name) if !pattern.is_open && !HeaderRole::usual(name.as_str()).is_adjustable() => {
            Err(format!("the guard handles `{name}` itself"))
        }
        _ => Ok(pattern),
    }
}
