//! A run's journal, beside the files as they are now.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Error;
use super::format::{Before, Content, FORMAT, Identity, Line, Stamp};
use super::repository::{self, staged};
use super::store::{Shelf, Store};
use crate::place::Node;

/// How long after a killed run's last note a change still counts as its own, in nanoseconds.
const LAST_BREATH: i64 = 100_000_000;

/// `None` where nothing is at the path.
type State = Option<Stamp>;

pub struct Changes {
    pub run: String,
    /// The run that it has put back, if it is an undo.
    pub undoes: Option<String>,
    /// Paths whose changes could not be noted. Past the journal's limit, only the first is here.
    pub missed: Vec<PathBuf>,
    pub(super) store: Store,
    pub(super) shelf: Shelf,
    pub(super) entries: BTreeMap<PathBuf, Entry>,
    pub(super) saved: HashSet<Content>,
    /// Each git directory's state at the end of the run, and whether it is another now.
    repositories: HashMap<PathBuf, (String, OnceCell<bool>)>,
    cursory: bool,
    /// When it was last written to, if the run has not noted its end.
    cut_off: Option<i64>,
    /// Where each file was when the run ended.
    places: OnceCell<HashMap<Identity, PathBuf>>,
    /// The journal after it, which is read only if a path is not as this run has left it.
    next: OnceCell<Option<Box<Self>>>,
}

pub(super) struct Entry {
    pub before: Option<Stamp>,
    pub target: Option<PathBuf>,
    pub content: Option<Content>,
    spare: Option<usize>,
    pub after: Option<Stamp>,
    /// Whether the run has left it as it found it.
    same: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Added,
    Changed,
    Deleted,
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A path that is not as it was before the run.
pub struct Change<'a> {
    pub path: &'a Path,
    pub kind: Kind,
    all: &'a Changes,
    pub(super) entry: &'a Entry,
    pub(super) now: Option<Stamp>,
}

/// What is at a path, before the run or now.
#[derive(Default)]
pub struct Side {
    /// With its kind. 0 if nothing is there.
    pub mode: u32,
    pub size: u64,
    /// A file's bytes or a link's target. `None` if that is too large or was not kept.
    pub content: Option<Vec<u8>>,
}

pub(super) fn look(path: &Path) -> Option<Node> {
    Node::at(path).ok().flatten()
}

fn same_bytes(a: &Node, b: &Node) -> io::Result<bool> {
    let [mut a, mut b] = [a.read()?, b.read()?].map(|file| BufReader::with_capacity(64 << 10, file));
    loop {
        let (own, other) = (a.fill_buf()?, b.fill_buf()?);
        let length = own.len().min(other.len());
        if length == 0 || own[..length] != other[..length] {
            return Ok(own.is_empty() && other.is_empty());
        }
        a.consume(length);
        b.consume(length);
    }
}

impl Changes {
    pub fn open(store: &Store, run: &str) -> Result<Self, Error> {
        let shelf = store.shelf(run);
        let file = File::open(shelf.journal()).ok().filter(|_| !run.contains('/'));
        let file = file.ok_or_else(|| Error::NoRun(run.into()))?;
        let mut this = Self {
            run: run.into(),
            undoes: None,
            missed: Vec::new(),
            store: store.clone(),
            shelf,
            entries: BTreeMap::new(),
            saved: HashSet::new(),
            cursory: false,
            repositories: HashMap::new(),
            cut_off: Some(Stamp::of(&file.metadata()?).changed),
            places: OnceCell::new(),
            next: OnceCell::new(),
        };
        let (mut reader, mut text) = (BufReader::new(file), Vec::new());
        // The change that an unfinished line is about was never made.
        while reader.read_until(b'\n', &mut text)? > 0 && text.ends_with(b"\n") {
            match serde_json::from_slice(&text) {
                Ok(Line::Start { v: ..=FORMAT, undoes }) => this.undoes = undoes,
                Ok(Line::Before(Before { path, stamp, target, content, spare })) => {
                    let entry = Entry {
                        before: stamp,
                        target: target.map(Into::into),
                        content,
                        spare,
                        after: None,
                        same: false,
                    };
                    this.entries.entry(path.into()).or_insert(entry);
                }
                Ok(Line::Saved(content)) => _ = this.saved.insert(content),
                Ok(Line::Stays(content)) => _ = this.saved.remove(&content),
                Ok(Line::Missed(path)) => this.missed.push(path.into()),
                Ok(Line::After(path, stamp)) => {
                    this.entries
                        .get_mut(&PathBuf::from(path))
                        .into_iter()
                        .for_each(|own| own.after = Some(stamp));
                }
                Ok(Line::Repository(path, state)) => {
                    _ = this.repositories.insert(path.into(), (state, OnceCell::new()))
                }
                Ok(Line::Same(path)) => {
                    this.entries.get_mut(&PathBuf::from(path)).into_iter().for_each(|own| own.same = true)
                }
                Ok(Line::End) => this.cut_off = None,
                Ok(Line::Start { .. }) | Err(_) => return Err(Error::Unreadable(this.shelf.journal())),
            }
            text.clear();
        }
        Ok(this)
    }

    /// Takes a file in an ignored directory that has been replaced for changed, without reading it.
    pub fn cursory(self) -> Self {
        Self { cursory: true, ..self }
    }

    /// The last run that has changed one of `paths`, or anything if there are none. Once all of that has been put
    /// back that can be, with `force` or without, the last undo.
    pub fn latest(store: &Store, paths: &[PathBuf], force: bool) -> Result<Option<Self>, Error> {
        let mut last_undo = None::<Self>;
        for run in store.runs().iter().rev() {
            let changes = Self::open(store, run)?;
            let is_open = |change: &Change, undo: &Self| {
                change.is_kept()
                    && if change.is_later() { force } else { !undo.entries.contains_key(change.path) }
            };
            let differs = changes
                .among(paths)
                .any(|change| last_undo.as_ref().is_none_or(|undo| is_open(&change, undo)));
            match &changes.undoes {
                Some(_) => last_undo = last_undo.or(differs.then_some(changes)),
                None if differs => return Ok(Some(changes)),
                None if last_undo.is_some()
                    && changes.entries.values().any(|own| changes.has_altered(own)) =>
                {
                    break;
                }
                None => {}
            }
        }
        Ok(last_undo)
    }

    /// Those in or below `paths`, with the directories that these need, or all if there are none. Parents come first.
    pub fn among<'a>(&'a self, paths: &[PathBuf]) -> impl Iterator<Item = Change<'a>> {
        self.entries.iter().filter_map(|(path, entry)| self.select(path, entry, paths))
    }

    pub(super) fn select<'a>(
        &'a self,
        path: &'a Path,
        entry: &'a Entry,
        paths: &[PathBuf],
    ) -> Option<Change<'a>> {
        let leads_to =
            |own: &PathBuf| own.starts_with(path) && entry.before.is_some_and(|own| own.is_directory());
        let named = paths.is_empty() || paths.iter().any(|own| path.starts_with(own));
        (self.has_altered(entry) && (named || paths.iter().any(leads_to)))
            .then(|| self.compare(path, entry))?
            .filter(|change| named || !change.now.is_some_and(|now| now.is_directory()))
    }

    /// Whether the run may have left the path other than it found it.
    fn has_altered(&self, entry: &Entry) -> bool {
        !entry.same && (self.cut_off.is_some() || entry.before.or(entry.after).is_some())
    }

    /// Marks those that were there before the run and are the same now, and returns them.
    pub(super) fn mark_same(&mut self) -> Vec<PathBuf> {
        let lasting =
            self.entries.iter().filter(|(_, entry)| entry.before.is_some() && entry.after.is_some());
        let same = lasting.filter(|(path, entry)| self.compare(path, entry).is_none());
        let same: Vec<PathBuf> = same.map(|(path, _)| path.clone()).collect();
        for path in &same {
            self.entries.get_mut(path).into_iter().for_each(|own| own.same = true);
        }
        same
    }

    /// Whether refs or an index have changed since the run. `None` if that is not known.
    pub(super) fn has_moved_on(&self, repository: &Path) -> Option<bool> {
        let (state, differs) = self.repositories.get(repository)?;
        Some(*differs.get_or_init(|| *state != repository::state(repository)))
    }

    fn compare<'a>(&'a self, path: &'a Path, entry: &'a Entry) -> Option<Change<'a>> {
        let node = look(path);
        let now = node.as_ref().map(|node| Stamp::of(&node.metadata));
        let kind = match (entry.before, node.zip(now)) {
            (None, None) => return None,
            (None, Some(_)) => Kind::Added,
            (Some(_), None) => Kind::Deleted,
            (Some(before), Some((node, now))) => {
                let same = before.mode == now.mode && entry.target == node.target();
                let is_refreshed = || {
                    staged(path, &node).is_some_and(|now| {
                        Some(now) == self.earlier(entry).and_then(|old| staged(path, &old))
                    })
                };
                (!same || (before.is_file() && !self.has_same_bytes(entry, &node) && !is_refreshed()))
                    .then_some(Kind::Changed)?
            }
        };
        Some(Change { path, kind, all: self, entry, now })
    }

    pub(super) fn has_same_bytes(&self, entry: &Entry, file: &Node) -> bool {
        let now = Stamp::of(&file.metadata);
        let is_it = |old: &Node| {
            Stamp::of(&old.metadata).identity == now.identity
                || (!(self.cursory && entry.spare.is_some()) && same_bytes(old, file).unwrap_or(false))
        };
        entry.before == Some(now)
            || (entry.before.is_some_and(|before| before.size == now.size)
                && self.earlier(entry).as_ref().is_some_and(is_it))
    }

    /// The file that has what was at a path: in the store, or wherever the run has moved it.
    pub(super) fn earlier(&self, entry: &Entry) -> Option<Node> {
        let (content, before) = entry.content.zip(entry.before)?;
        let kept = look(&self.shelf.content(content));
        let found =
            if kept.is_some() || self.saved.contains(&content) { kept } else { self.moved(before.identity) };
        found.filter(|file| file.metadata.len() == before.size)
    }

    /// The file that the run has left with this identity, under whichever name.
    pub(super) fn moved(&self, identity: Identity) -> Option<Node> {
        let places = self.places.get_or_init(|| {
            let present = |path: &Path| self.cut_off.and_then(|_| Some(Stamp::of(&look(path)?.metadata)));
            let place = |(path, entry): (&'_ PathBuf, &Entry)| {
                Some((entry.after.or_else(|| present(path))?.identity, path.clone()))
            };
            self.entries.iter().filter_map(place).collect()
        });
        let path = places.get(&identity)?;
        look(path).filter(|file| self.is_as_left(path, &self.entries[path], Some(Stamp::of(&file.metadata))))
    }

    fn is_as_left(&self, path: &Path, entry: &Entry, now: State) -> bool {
        self.originals(path, now).any(|own| match self.cut_off {
            Some(time) => own.is_none_or(|own| own.is_directory() || own.changed <= time + LAST_BREATH),
            None => own.map(Stamp::version) == entry.after.map(Stamp::version),
        })
    }

    /// The state that a path has now, and then each state before a later run or undo that it is the same as.
    fn originals(&self, path: &Path, now: State) -> impl Iterator<Item = State> {
        let later = std::iter::once_with(|| std::iter::successors(self.next(), |own| own.next())).flatten();
        let same = later
            .filter_map(move |own| own.entries.get(path).filter(|entry| own.compare(path, entry).is_none()));
        [now].into_iter().chain(same.map(|entry| entry.before))
    }

    fn next(&self) -> Option<&Self> {
        let mut later = std::iter::once_with(|| self.store.runs()).flatten().filter(|run| *run > self.run);
        self.next
            .get_or_init(|| later.find_map(|run| Self::open(&self.store, &run).ok().map(Box::new)))
            .as_deref()
    }
}

impl Change<'_> {
    pub fn is_directory(&self) -> bool {
        [self.entry.before, self.now].iter().flatten().all(Stamp::is_directory)
    }

    /// The repository's or the ignored directory that it is in, whose changes are too many to be of interest.
    pub fn bulk(&self) -> Option<PathBuf> {
        let ignored = self.entry.spare.map(|depth| self.path.iter().take(depth).collect());
        ignored.into_iter().chain(repository::around(self.path)).min()
    }

    /// Whether it can be put back.
    pub fn is_kept(&self) -> bool {
        self.entry.content.is_none() || self.all.earlier(self.entry).is_some()
    }

    /// Whether it is no longer as the run left it.
    pub fn is_later(&self) -> bool {
        match repository::around(self.path).and_then(|own| self.all.has_moved_on(&own)) {
            Some(moved_on) if moved_on || self.path.ends_with("index") => moved_on,
            _ => !self.all.is_as_left(self.path, self.entry, self.now),
        }
    }

    /// Before the run and now, with contents of up to `limit` bytes.
    pub fn sides(&self, limit: u64) -> [Side; 2] {
        let side = |stamp: Option<Stamp>, file: Option<Node>, target: Option<PathBuf>| {
            let Some(Stamp { mode, size, .. }) = stamp else { return Side::default() };
            let read = |file: Node| {
                let mut bytes = Vec::new();
                file.read().and_then(|file| file.take(limit).read_to_end(&mut bytes)).ok().map(|_| bytes)
            };
            let target = target.map(|target| target.into_os_string().into_encoded_bytes());
            Side { mode, size, content: target.or_else(|| file.filter(|_| size <= limit).and_then(read)) }
        };
        let now = look(self.path);
        let target = now.as_ref().and_then(Node::target);
        [
            side(self.entry.before, self.all.earlier(self.entry), self.entry.target.clone()),
            side(self.now, now, target),
        ]
    }
}
