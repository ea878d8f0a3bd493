//! Lets an entry that was built from other entries go when they are purged.
//!
//! What a call reads from any guard becomes tags of the call's own entry. The guard that was read notes
//! the reader as a dependent, and passes each of its purges on as a purge of such a tag.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;

use super::{LABEL_PART, Label, LabelKind, MOST_TAGS, Selector, Severity};
use crate::error::InvalidateError;
use crate::sync::{BiasedLock, Mutex, lock};

/// No tag that a user can write starts with this byte, since it is not UTF-8.
const MARK: u8 = 0xff;
/// Every dependent entry has this tag, for the purges that name no whole label.
const EVERY_ENTRY: u64 = 0;
/// An entry with too many sources has this tag in place of theirs, and goes with any purge.
const EVERY_PURGE: u64 = 1;

/// The rest of a purge that did not end at once.
pub(crate) type Purging = BoxFuture<'static, Result<(), InvalidateError>>;

/// Purges a guard's entries with a tag, given how many guards the purge has been through.
type Purge = Box<dyn Fn(&Label, Severity, u8) -> Option<Purging> + Send + Sync>;

/// A guard, as something that others build entries from.
pub(crate) struct Source {
    purge: Purge,
    has_tier: bool,
    has_too_many_sources: AtomicBool,
    dependents: BiasedLock<Vec<Weak<Self>>>,
}

/// A handle on the guard whose call is running.
pub(crate) trait Builds: Send + Sync {
    fn source(&self) -> &Arc<Source>;
}

tokio::task_local! {
    static BUILDING: Building;
}

struct Building {
    guard: Arc<dyn Builds>,
    read: OnceCell<Reads>,
    has_read_soft_purged: Cell<bool>,
}

/// What one call has read, which grows for as long as its body is being made.
#[derive(Clone, Default)]
pub(crate) struct Reads(Arc<Mutex<BTreeSet<u64>>>);

impl Reads {
    pub fn of_running_call() -> Self {
        BUILDING.try_with(|it| it.read.get_or_init(Self::default).clone()).unwrap_or_default()
    }

    pub fn are_of_running_call(&self) -> bool {
        BUILDING.try_with(|it| it.read.get().is_some_and(|it| Arc::ptr_eq(&it.0, &self.0)))
            == Ok(true)
    }

    pub fn tags(&self) -> Vec<Label> {
        lock(&self.0).iter().copied().map(tag).collect()
    }
}

/// What a batch has read, which each of its entries is built from.
pub(crate) struct Provenance {
    read: BTreeSet<u64>,
    has_read_soft_purged: bool,
}

impl Provenance {
    pub fn of_running_call() -> Self {
        let read = lock(&Reads::of_running_call().0).clone();
        Self { read, has_read_soft_purged: has_read_soft_purged() }
    }

    pub fn add_to_running_call(&self) {
        if !self.read.is_empty() {
            lock(&Reads::of_running_call().0).extend(&self.read);
        }
        self.has_read_soft_purged.then(note_soft_purged_read);
    }
}

/// Runs one of `guard`'s calls, and notes what it reads.
pub(crate) fn building<F: Future>(
    guard: Arc<dyn Builds>,
    call: F,
) -> impl Future<Output = F::Output> {
    BUILDING
        .scope(Building { guard, read: OnceCell::new(), has_read_soft_purged: false.into() }, call)
}

/// The tags for what the running call has read.
pub(crate) fn sources_read() -> Vec<Label> {
    let tags = BUILDING.try_with(|it| it.read.get().map(Reads::tags));
    tags.ok().flatten().unwrap_or_default()
}

/// Notes that the running call, if there is one, has been served a value that a soft purge covers.
pub(crate) fn note_soft_purged_read() {
    _ = BUILDING.try_with(|it| it.has_read_soft_purged.set(true));
}

/// Whether the running call's own value is out of date from the start.
pub(crate) fn has_read_soft_purged() -> bool {
    BUILDING.try_with(|it| it.has_read_soft_purged.get()).unwrap_or(false)
}

impl Source {
    pub fn new(has_tier: bool, purge: Purge) -> Arc<Self> {
        Arc::new(Self {
            purge,
            has_tier,
            has_too_many_sources: false.into(),
            dependents: BiasedLock::new(Vec::new()),
        })
    }

    /// Notes that the running call, if there is one, reads the key with this hash and these labels.
    #[inline]
    pub fn note_read<L: AsRef<[Label]>>(&self, key: u64, labels: impl FnOnce() -> L) {
        _ = BUILDING.try_with(|Building { guard: reader, read, .. }| {
            let (labels, read) = (labels(), read.get_or_init(Reads::default));
            self.note(reader.source(), &mut lock(&read.0), key, labels.as_ref())
        });
    }

    #[cold]
    fn note(&self, reader: &Arc<Self>, read: &mut BTreeSet<u64>, key: u64, labels: &[Label]) {
        if !self.dependents.read(|all| all.iter().any(|it| it.as_ptr() == Arc::as_ptr(reader))) {
            self.dependents.write(|all| {
                all.retain(|it| it.strong_count() > 0 && it.as_ptr() != Arc::as_ptr(reader));
                all.push(Arc::downgrade(reader));
            });
        }
        read.extend([EVERY_ENTRY, key]);
        read.extend(labels.iter().flat_map(|label| [1, 2].map(|fields| id_of(label, fields))));
        if read.contains(&EVERY_PURGE) || read.len() > MOST_TAGS {
            reader.has_too_many_sources.store(true, Relaxed);
            *read = [EVERY_ENTRY, EVERY_PURGE].into();
        }
    }

    /// Passes a purge on to the guards that have read this one. A purge that came from another node
    /// has been passed to the guards with a tier by that node. `hash` gives a key's.
    pub fn pass_on<K>(
        &self,
        selector: &Selector<K>,
        hash: impl FnOnce(&K) -> u64,
        severity: Severity,
        hops: u8,
        is_from_tier: bool,
    ) -> Vec<Purging> {
        /// Guards may read each other, so a purge must stop somewhere.
        const MOST_HOPS: u8 = 4;

        let mut dependents: Vec<_> =
            self.dependents.read(|all| all.iter().filter_map(Weak::upgrade).collect());
        if dependents.is_empty() || hops == MOST_HOPS {
            return Vec::new();
        }
        let id = match selector {
            Selector::Key(key) => hash(key),
            Selector::Label(label) if !label.bytes.is_empty() => id_of(label, 2),
            _ => EVERY_ENTRY,
        };
        let is_repeat = |it: &Self| {
            std::ptr::eq(it, self)
                && matches!(selector, Selector::Label(label) if *label == tag(id))
        };
        dependents.retain(|it| !(is_repeat(it) || is_from_tier && it.has_tier));
        let purges = dependents.iter().flat_map(|it| {
            let ids = [id]
                .into_iter()
                .chain(it.has_too_many_sources.load(Relaxed).then_some(EVERY_PURGE));
            ids.filter_map(|id| (it.purge)(&tag(id), severity, hops + 1))
        });
        purges.collect()
    }
}

/// Stands for a label's first `fields`, so that a purge of a path finds the readers of its queries. A
/// tag that stands for a source stands for itself, so a purge finds readers at any remove.
fn id_of(label: &Label, fields: usize) -> u64 {
    let mut hasher = DefaultHasher::new();
    match (label.kind, &*label.bytes) {
        (LabelKind::Tag, [MARK, hex @ .., 0]) => {
            return str::from_utf8(hex)
                .ok()
                .and_then(|hex| u64::from_str_radix(hex, 16).ok())
                .unwrap_or(EVERY_ENTRY);
        }
        (LabelKind::Digest, bytes) => {
            bytes.chunks(LABEL_PART).take(fields).for_each(|it| it.hash(&mut hasher))
        }
        (_, bytes) => bytes
            .split_inclusive(|&byte| byte == 0)
            .take(fields)
            .for_each(|it| it.hash(&mut hasher)),
    }
    hasher.finish()
}

fn tag(id: u64) -> Label {
    Label::new(LabelKind::Tag, [&[MARK], format!("{id:x}").as_bytes(), &[0]].concat())
}
