//! The Lua that makes each step atomic, and the encodings that it shares with us.

use std::fmt::Write;
use std::sync::LazyLock;

use redis::Script;

use crate::tier::{Key, LABEL_PART, Label, Purge, Scope};

macro_rules! scripts {
    ($($name:ident = $file:literal),+) => {$(
        pub(super) static $name: LazyLock<Script> = LazyLock::new(|| {
            Script::new(concat!(include_str!("scripts/common.lua"), include_str!(concat!("scripts/", $file))))
        });
    )+
        pub(super) fn all() -> Vec<&'static Script> {
            vec![$(&$name),+]
        }
    };
}

scripts!(
    ACQUIRE = "acquire.lua",
    CENSUS = "census.lua",
    CHECK = "check.lua",
    QUOTA = "quota.lua",
    RENEW = "renew.lua",
    RELEASE = "release.lua",
    PURGE = "purge.lua",
    SYNC = "sync.lua"
);

/// The names in Redis. The braces put them all in one slot of a cluster.
pub(super) struct Names {
    start: String,
    pub log: String,
    pub channel: String,
    pub scratch: String,
    pub calls: String,
    pub pace: String,
    pub nodes: String,
}

impl Names {
    /// Redis shares channels among its databases, so the channel's name holds the database's
    /// number.
    pub fn new(tag: &str, database: i64) -> Self {
        let start = format!("stampede:{{{tag}}}:");
        Self {
            log: format!("{start}log"),
            scratch: format!("{start}check"),
            calls: format!("{start}calls"),
            pace: format!("{start}pace"),
            nodes: format!("{start}nodes"),
            channel: format!("{start}events:{database}"),
            start,
        }
    }

    /// The channel that only one node listens to.
    pub fn channel_of(&self, node: &[u8; 16]) -> String {
        format!("{}node:{:032x}", self.start, u128::from_be_bytes(*node))
    }

    /// The names of the key's record, lease and news.
    pub fn of(&self, key: &Key) -> [String; 3] {
        let (high, low) = key.split_at(16);
        let mut name = self.start.clone();
        for half in [high, low] {
            _ = write!(
                name,
                "{:032x}",
                u128::from_be_bytes(half.try_into().expect("half of 32 bytes"))
            );
        }
        [name.clone(), name.clone() + ":lease", name + ":news"]
    }
}

/// Each label as its number of parts, then the parts.
pub(super) fn pack_labels(labels: &[Label]) -> Vec<u8> {
    labels
        .iter()
        .flat_map(|label| {
            [(label.len() / LABEL_PART) as u8].into_iter().chain(label.iter().copied())
        })
        .collect()
}

/// A purge as a member of the log.
pub(super) fn member(purge: &Purge) -> Vec<u8> {
    let (kind, bytes) = match &purge.scope {
        Scope::Label(label) => (b'#', label),
        Scope::Prefix(prefix) => (b'/', prefix),
    };
    [&[if purge.is_soft { b's' } else { b'h' }, kind], &bytes[..]].concat()
}

pub(super) fn purge_of(member: &[u8]) -> Option<Purge> {
    let (&[severity, kind], bytes) = member.split_first_chunk()?;
    let scope = if kind == b'/' { Scope::Prefix(bytes.into()) } else { Scope::Label(bytes.into()) };
    Some(Purge { scope, is_soft: severity == b's' })
}

/// What goes over the channel.
pub(super) enum Event<'a> {
    /// A lease has ended or let go.
    Wake(Key),
    Purged {
        node: &'a [u8; 16],
        number: u64,
        purge: Purge,
    },
    /// A node asks every other to say when it has applied the purges up to this number.
    RollCall {
        asker: &'a [u8; 16],
        id: &'a [u8; 8],
        number: u64,
    },
    Present(&'a [u8; 8]),
}

impl<'a> Event<'a> {
    pub fn wake(key: &Key) -> Vec<u8> {
        [b"W", &key[..]].concat()
    }

    pub fn roll_call(asker: &[u8; 16], id: &[u8; 8], number: u64) -> Vec<u8> {
        [b"R", &asker[..], id, &number.to_be_bytes()].concat()
    }

    pub fn present(id: &[u8; 8]) -> Vec<u8> {
        [b"A", &id[..]].concat()
    }

    pub fn parse(message: &'a [u8]) -> Option<Self> {
        if let Some((asker, rest)) = message.strip_prefix(b"R").and_then(<[u8]>::split_first_chunk)
        {
            let (id, number) = rest.split_first_chunk()?;
            return Some(Self::RollCall {
                asker,
                id,
                number: u64::from_be_bytes(number.try_into().ok()?),
            });
        }
        if let Some(id) = message.strip_prefix(b"A") {
            return id.try_into().ok().map(Self::Present);
        }
        if let Some(key) = message.strip_prefix(b"W") {
            return key.try_into().ok().map(Self::Wake);
        }
        let (node, rest) = message.strip_prefix(b"P")?.split_first_chunk()?;
        let (number, member) = rest.split_at(rest.iter().position(|&byte| byte == b' ')?);
        Some(Self::Purged {
            node,
            number: str::from_utf8(number).ok()?.parse().ok()?,
            purge: purge_of(&member[1..])?,
        })
    }
}
