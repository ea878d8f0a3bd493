//! The methods that are guarded.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use prost::Message;
use prost_types::FileDescriptorSet;
use prost_types::method_options::IdempotencyLevel;
use smallvec::SmallVec;

use crate::ConfigError;
use crate::freshness::Lifetimes;
use crate::label::Label;

/// How many unguarded calls are compared with the guarded names.
const WATCHED_CALLS: usize = 10_000;

/// `package.service/method`, in lower case and without underscores, so that Rust's spelling of a
/// name finds it as well as the `.proto` file's.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct MethodName(SmallVec<[u8; 64]>);

impl MethodName {
    /// Reads `/package.Service/Method`, with or without its first slash, or with a dot for both.
    pub fn parse(text: &str) -> Result<Self, String> {
        let name = text.trim();
        let name = name.strip_prefix(['/', '.']).unwrap_or(name);
        let is_word = |word: &str| {
            !word.is_empty()
                && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        name.split_once('/')
            .or(name.rsplit_once('.').filter(|_| !text.contains('/')))
            .filter(|(service, method)| service.split('.').all(is_word) && is_word(method))
            .map(|(service, method)| Self::new(service, method))
            .ok_or_else(|| {
                format!("{text:?} is not a method name such as \"/shop.Catalog/GetProduct\"")
            })
    }

    /// The method that a request's path ends in.
    pub fn of_path(path: &str) -> Option<Self> {
        let mut segments = path.rsplit('/');
        let method = segments.next()?;
        Some(Self::new(segments.next()?, method))
    }

    fn new(service: &str, method: &str) -> Self {
        let mut name = SmallVec::from_slice(service.as_bytes());
        name.push(b'/');
        name.extend_from_slice(method.as_bytes());
        if name.contains(&b'_') {
            name.retain(|byte| *byte != b'_');
        }
        name.make_ascii_lowercase();
        Self(name)
    }

    /// Whether one may be a slip for the other: a letter or two apart, or with one's package left out.
    fn resembles(&self, other: &Self) -> bool {
        let (a, b) = (&self.0[..], &other.0[..]);
        let lacks_package =
            |whole: &[u8], part| whole.strip_suffix(part).is_some_and(|it| it.ends_with(b"."));
        lacks_package(a, b)
            || lacks_package(b, a)
            || (a.len().abs_diff(b.len()) <= 2 && strsim::generic_damerau_levenshtein(a, b) <= 2)
    }

    /// The start of the labels of its entries.
    pub fn label(&self) -> Vec<u8> {
        [&self.0[..], b"\0"].concat()
    }
}

/// Turns the guard's lifetimes into a method's own.
pub(super) type Adjustment =
    Box<dyn FnOnce(Lifetimes) -> Result<Lifetimes, ConfigError> + Send + Sync>;

pub(super) struct Method {
    /// As the user wrote it.
    spelling: String,
    adjustments: Vec<Adjustment>,
    /// Its own, if it has any.
    pub lifetimes: Option<Lifetimes>,
    /// Whether it is known to answer with a stream.
    pub streams_responses: AtomicBool,
    /// Whether it has had no call, and no warning.
    is_in_doubt: AtomicBool,
}

/// What a descriptor set says of a method.
pub(super) struct Described {
    pub path: String,
    pub streams_requests: bool,
    pub streams_responses: bool,
    pub has_no_side_effects: bool,
}

#[derive(Default)]
pub(super) struct Methods {
    guarded: BTreeMap<MethodName, Method>,
    /// The methods that write, each as the user spelt it and with the tags that it invalidates.
    writes: BTreeMap<MethodName, (String, Vec<Label>)>,
    pub described: Option<Vec<Described>>,
    unguarded_calls: AtomicUsize,
}

impl Methods {
    pub fn get(&self, name: &MethodName) -> Option<&Method> {
        self.guarded.get(name)
    }

    /// The guarded method that a call to `path` is for.
    pub fn called_at(&self, path: &str) -> Option<&Method> {
        let name = MethodName::of_path(path)?;
        let method = self.get(&name);
        match method {
            Some(method) if method.is_in_doubt.load(Relaxed) => {
                method.is_in_doubt.store(false, Relaxed)
            }
            None if self.unguarded_calls.load(Relaxed) < WATCHED_CALLS => {
                self.look_for_slip(&name, path)
            }
            _ => {}
        }
        method
    }

    /// Warns once if an unguarded call resembles a guarded method that has had no call, since that
    /// name may be misspelt.
    #[cold]
    fn look_for_slip(&self, called: &MethodName, path: &str) {
        self.unguarded_calls.fetch_add(1, Relaxed);
        for (name, Method { spelling, is_in_doubt, .. }) in &self.guarded {
            if is_in_doubt.load(Relaxed)
                && name.resembles(called)
                && is_in_doubt.swap(false, Relaxed)
            {
                tracing::warn!(
                    "{path:?} is not guarded, and {spelling:?}, which is, has had no call. If that is a \
                     slip, correct it; `check_against` finds slips at start-up"
                );
            }
        }
    }

    pub fn add(&mut self, spelling: &str, adjustment: Option<Adjustment>) -> Result<(), String> {
        let new = || Method {
            spelling: spelling.to_owned(),
            adjustments: Vec::new(),
            lifetimes: None,
            streams_responses: AtomicBool::new(false),
            is_in_doubt: AtomicBool::new(true),
        };
        self.guarded
            .entry(MethodName::parse(spelling)?)
            .or_insert_with(new)
            .adjustments
            .extend(adjustment);
        Ok(())
    }

    pub fn add_write(&mut self, spelling: &str, tags: Vec<Label>) -> Result<(), String> {
        let write = self.writes.entry(MethodName::parse(spelling)?);
        write.or_insert((spelling.to_owned(), Vec::new())).1.extend(tags);
        Ok(())
    }

    /// The tags that a call to `path` invalidates.
    pub fn tags_written_at(&self, path: &str) -> Vec<Label> {
        let name = (!self.writes.is_empty()).then(|| MethodName::of_path(path)).flatten();
        let write = name.and_then(|name| self.writes.get(&name));
        write.map(|(_, tags)| tags.clone()).unwrap_or_default()
    }

    pub fn complete(&mut self, lifetimes: &Lifetimes) -> Result<(), ConfigError> {
        if self.guarded.is_empty() {
            let problem =
                "no method is named, or marked `option idempotency_level = NO_SIDE_EFFECTS`";
            return Err(ConfigError::new("grpc", problem));
        }
        let described = self.described.take();
        for (name, (spelling, _)) in &self.writes {
            let problem = match &described {
                _ if self.guarded.contains_key(name) => "is guarded, so it must not write",
                Some(all) if find(all, name).is_none() => "is not in the descriptors",
                _ => continue,
            };
            return Err(ConfigError::new("invalidates", format_args!("{spelling:?} {problem}")));
        }
        for (name, method) in &mut self.guarded {
            if let Some(described) = &described {
                method.check(find(described, name))?;
            }
            for adjust in method.adjustments.drain(..) {
                method.lifetimes = Some(adjust(method.lifetimes.unwrap_or(*lifetimes))?);
            }
        }
        Ok(())
    }
}

impl Method {
    fn check(&self, described: Option<&Described>) -> Result<(), ConfigError> {
        let problem = match described {
            Some(Described { streams_requests: false, streams_responses, .. }) => {
                self.streams_responses.store(*streams_responses, Relaxed);
                return Ok(());
            }
            Some(_) => "takes a stream of requests, and only a call with one can be guarded",
            None => "is not in the descriptors",
        };
        Err(ConfigError::new("grpc", format_args!("{:?} {problem}", self.spelling)))
    }
}

fn find<'a>(described: &'a [Described], name: &MethodName) -> Option<&'a Described> {
    described.iter().find(|it| MethodName::of_path(&it.path).as_ref() == Some(name))
}

/// Every method in an encoded `FileDescriptorSet`.
pub(super) fn describe(descriptors: &[u8]) -> Result<Vec<Described>, String> {
    let set = FileDescriptorSet::decode(descriptors)
        .map_err(|error| format!("it is not an encoded FileDescriptorSet: {error}"))?;
    let mut described = Vec::new();
    for file in &set.file {
        for service in &file.service {
            let qualified = format!("{}.{}", file.package(), service.name());
            described.extend(service.method.iter().map(|method| Described {
                path: format!("/{}/{}", qualified.trim_start_matches('.'), method.name()),
                streams_requests: method.client_streaming(),
                streams_responses: method.server_streaming(),
                has_no_side_effects: method.options.as_ref().is_some_and(|options| {
                    options.idempotency_level() == IdempotencyLevel::NoSideEffects
                }),
            }));
        }
    }
    Ok(described)
}
