//! The methods that are guarded.

use std::collections::BTreeMap;

use prost::Message;
use prost_types::FileDescriptorSet;
use prost_types::method_options::IdempotencyLevel;
use smallvec::SmallVec;

use crate::ConfigError;
use crate::engine::Lifetimes;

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

    /// The start of the labels of its entries.
    pub fn label(&self) -> Vec<u8> {
        [b"m", &self.0[..], b"\0"].concat()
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
}

/// What a descriptor set says of a method.
pub(super) struct Described {
    pub path: String,
    pub is_streaming: bool,
    pub has_no_side_effects: bool,
}

#[derive(Default)]
pub(super) struct Methods {
    guarded: BTreeMap<MethodName, Method>,
    pub described: Option<Vec<Described>>,
}

impl Methods {
    pub fn get(&self, name: &MethodName) -> Option<&Method> {
        self.guarded.get(name)
    }

    pub fn add(&mut self, spelling: &str, adjustment: Option<Adjustment>) -> Result<(), String> {
        let new =
            || Method { spelling: spelling.to_owned(), adjustments: Vec::new(), lifetimes: None };
        self.guarded
            .entry(MethodName::parse(spelling)?)
            .or_insert_with(new)
            .adjustments
            .extend(adjustment);
        Ok(())
    }

    pub fn complete(&mut self, lifetimes: &Lifetimes) -> Result<(), ConfigError> {
        if self.guarded.is_empty() {
            let problem =
                "no method is named, or marked `option idempotency_level = NO_SIDE_EFFECTS`";
            return Err(ConfigError::new("grpc", problem));
        }
        let described = self.described.take();
        for (name, method) in &mut self.guarded {
            if let Some(described) = &described {
                method.check(
                    described
                        .iter()
                        .find(|it| MethodName::of_path(&it.path).as_ref() == Some(name)),
                )?;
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
            Some(Described { is_streaming: false, .. }) => return Ok(()),
            Some(_) => "is a streaming method, and only unary ones can be guarded",
            None => "is not in the descriptors",
        };
        Err(ConfigError::new("grpc", format_args!("{:?} {problem}", self.spelling)))
    }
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
                is_streaming: method.client_streaming() || method.server_streaming(),
                has_no_side_effects: method.options.as_ref().is_some_and(|options| {
                    options.idempotency_level() == IdempotencyLevel::NoSideEffects
                }),
            }));
        }
    }
    Ok(described)
}
