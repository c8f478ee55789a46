//! Notes one run's changes, each before it is made.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::format::{Before, Content, FORMAT, Identity, Line, Stamp};
use super::spare::Spare;
use super::store::{BLOCK, Room, Shelf, Store};
use super::{Changes, repository};
use crate::place::Node;

/// Past this many paths no more are noted, and past a quarter of it none in an ignored directory.
const MAX_PATHS: usize = 2_000_000;
/// A larger file in an ignored directory is not worth the wait for a copy.
const MAX_SPARE_COPY: u64 = 8 << 20;

pub struct Journal(Option<Mutex<Open>>);

#[derive(Default)]
pub struct Ending {
    /// [Cursory](Changes::cursory), and `None` if nothing was noted.
    pub changes: Option<Changes>,
    pub has_losses: bool,
}

struct Open {
    run: String,
    shelf: Shelf,
    undoes: Option<String>,
    /// Made at the first change.
    file: Option<File>,
    room: Room,
    spare: Spare,
    noted: HashMap<PathBuf, Option<Content>>,
    /// With each file as it was first seen, which holds for its other names too.
    files: HashMap<Identity, (Content, Keeping, Stamp)>,
    contents: usize,
    /// The inodes that have been changed through a name that has gone, and have another.
    strays: HashSet<u64>,
    tops: HashSet<PathBuf>,
    /// Whether a path has been passed over for the limit, among those worth keeping and among the rest.
    overflowed: [bool; 2],
    has_losses: bool,
    failure: Option<io::Error>,
    /// Why a write has failed. It may have left half a line, after which no other could be read.
    fault: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Keeping {
    /// Nothing has touched its content, under whatever name it has now.
    InPlace,
    /// The store has the file itself.
    Linked,
    Copied,
    GivenUp,
}

impl Journal {
    /// With a `limit` of 0 it does nothing.
    pub fn new(store: &Store, run: &str, limit: u64) -> Self {
        Self((limit > 0).then(|| {
            Mutex::new(Open {
                run: run.into(),
                shelf: store.shelf(run),
                undoes: None,
                file: None,
                room: Room::new(store.clone(), limit),
                spare: Spare::default(),
                noted: HashMap::new(),
                files: HashMap::new(),
                contents: 0,
                strays: HashSet::new(),
                tops: HashSet::new(),
                overflowed: [false; 2],
                has_losses: false,
                failure: None,
                fault: None,
            })
        }))
    }

    pub(super) fn undoing(store: &Store, run: &str, undone: &str) -> Self {
        let journal = Self::new(store, run, u64::MAX);
        journal.0.iter().for_each(|open| open.lock().undoes = Some(undone.into()));
        journal
    }

    /// Why the journal cannot be written. From then on nothing could be undone, so no change may go ahead.
    pub fn fault(&self) -> Option<String> {
        self.0.as_ref()?.lock().fault.clone()
    }

    /// False if something could not be kept, which the run's end reports.
    fn with(&self, work: impl FnOnce(&mut Open) -> io::Result<bool>) -> bool {
        let Some(mut open) = self.0.as_ref().map(Mutex::lock) else { return false };
        let kept = work(&mut open).map_err(|error| _ = open.failure.get_or_insert(error)) == Ok(true);
        open.has_losses |= !kept;
        kept
    }

    /// Call it before any change to `path`, which is in the granted tree `top`.
    pub fn note(&self, path: &Path, top: &Path) -> bool {
        self.with(|open| open.note(path, top))
    }

    /// Call it as well before what has this name loses it.
    pub fn before_removal(&self, path: &Path) -> bool {
        self.with(|open| Node::at(path)?.map_or(Ok(true), |file| open.save(&file, true)))
    }

    /// And before a file is written in place.
    pub fn before_writing(&self, file: io::Result<Node>) -> bool {
        self.with(|open| open.save(&file?, false))
    }

    /// Notes how the run has left each path.
    pub fn end(&self) -> io::Result<Ending> {
        let Some(mut open) = self.0.as_ref().map(Mutex::lock) else { return Ok(Ending::default()) };
        let has_losses = open.has_losses || open.room.has_dropped;
        let ended = if open.file.is_some() { open.end().map(Some) } else { Ok(None) };
        open.file = None;
        open.failure.take().map_or(ended.map(|changes| Ending { changes, has_losses }), Err)
    }
}

impl Open {
    fn write(&mut self, lines: impl IntoIterator<Item = Line>) -> io::Result<()> {
        if let Some(fault) = &self.fault {
            return Err(io::Error::other(fault.clone()));
        }
        self.append(lines).inspect_err(|error| self.fault = Some(error.to_string()))
    }

    fn append(&mut self, lines: impl IntoIterator<Item = Line>) -> io::Result<()> {
        let start = self.file.is_none().then(|| Line::Start { v: FORMAT, undoes: self.undoes.clone() });
        let mut text = Vec::with_capacity(256);
        for line in start.into_iter().chain(lines) {
            serde_json::to_writer(&mut text, &line)?;
            text.push(b'\n');
        }
        self.room.own[0] += text.len() as u64;
        match &mut self.file {
            Some(file) => file,
            none => none.insert(self.shelf.create()?),
        }
        .write_all(&text)
    }

    fn note(&mut self, path: &Path, top: &Path) -> io::Result<bool> {
        if self.noted.contains_key(path) {
            return Ok(true);
        }
        if !self.tops.contains(top) {
            self.tops.insert(top.into());
        }
        let spare = self.spare.holding(path, top, |file| {
            let kept = self.noted.get(file).copied().flatten();
            kept.and_then(|own| crate::git::read(&self.shelf.content(own))).or_else(|| crate::git::read(file))
        });
        if self.noted.len() >= if spare.is_some() { MAX_PATHS / 4 } else { MAX_PATHS } {
            let told = std::mem::replace(&mut self.overflowed[usize::from(spare.is_some())], true);
            return self.write((!told).then(|| Line::Missed(path.to_owned().into()))).map(|()| false);
        }
        let Ok(node) = Node::at(path) else {
            self.noted.insert(path.into(), None);
            return self.write([Line::Missed(path.to_owned().into())]).map(|()| false);
        };
        let stamp = node.as_ref().map(|node| Stamp::of(&node.metadata));
        let (content, first) =
            stamp.filter(|own| !own.is_directory()).map(|own| self.content_of(own, spare.is_some())).unzip();
        let (stamp, content) = (first.or(stamp), content.filter(|_| first.is_some_and(|own| own.is_file())));
        let target = node.and_then(|node| node.target()).map(Into::into);
        self.write([Line::Before(Before { path: path.to_owned().into(), stamp, target, content, spare })])?;
        self.noted.insert(path.into(), content);
        Ok(true)
    }

    fn content_of(&mut self, stamp: Stamp, spare: bool) -> (Content, Stamp) {
        match self.files.get(&stamp.identity) {
            // Where births are not known, a file with one name may only have the number of one that has gone.
            Some(&(content, keeping, first))
                if stamp.links > 1 || stamp.identity.2 != 0 || keeping == Keeping::InPlace =>
            {
                (content, first)
            }
            _ => {
                self.contents += 1;
                let content = Content { number: self.contents, spare };
                self.files.insert(stamp.identity, (content, Keeping::InPlace, stamp));
                (content, stamp)
            }
        }
    }

    /// A file that is `leaving` is kept itself where that can be done, which costs no copy.
    fn save(&mut self, file: &Node, leaving: bool) -> io::Result<bool> {
        let stamp = Stamp::of(&file.metadata);
        let Some(&(content, keeping, first)) = self.files.get(&stamp.identity) else { return Ok(true) };
        let is_altered = if leaving {
            keeping == Keeping::Copied || stamp.mode != first.mode
        } else {
            keeping == Keeping::Linked
        };
        if is_altered && !content.spare && first.links > 1 && stamp.links > 1 {
            self.strays.insert(stamp.identity.1);
        }
        if !stamp.is_file() {
            return Ok(true);
        }
        let has_room = match keeping {
            Keeping::Linked if !leaving => std::fs::remove_file(self.shelf.content(content)).is_ok(),
            Keeping::InPlace => {
                self.write([Line::Saved(content)])?;
                self.room.make(&self.shelf, stamp.size.max(BLOCK), content.spare)
            }
            _ => return Ok(keeping != Keeping::GivenUp),
        };
        let is_worth_a_copy = !content.spare || stamp.size <= MAX_SPARE_COPY || self.undoes.is_some();
        let keeping = match has_room {
            true if leaving && self.shelf.link(content, file).is_ok() => Keeping::Linked,
            true if is_worth_a_copy && self.shelf.copy(content, file).is_ok() => Keeping::Copied,
            _ => Keeping::GivenUp,
        };
        self.files.insert(stamp.identity, (content, keeping, first));
        Ok(keeping != Keeping::GivenUp)
    }

    /// Only a search can find a file's other names, and few runs need one.
    fn note_strays(&mut self) -> io::Result<()> {
        // A descriptor can change the mode of a file that the store has.
        for &(content, _, first) in
            self.files.values().filter(|(_, keeping, first)| *keeping == Keeping::Linked && first.links > 1)
        {
            let is_altered = self.shelf.content(content).metadata().is_ok_and(|now| now.mode() != first.mode);
            self.strays.extend(is_altered.then_some(first.identity.1));
        }
        for top in
            std::mem::take(&mut self.tops).into_iter().filter(|_| self.undoes.is_none()).collect::<Vec<_>>()
        {
            let mut directories = Vec::from_iter((!self.strays.is_empty()).then(|| top.clone()));
            while let Some(directory) = directories.pop() {
                for entry in directory.read_dir().into_iter().flatten().flatten() {
                    if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                        directories.push(entry.path());
                    } else if self.strays.contains(&entry.ino()) {
                        self.note(&entry.path(), &top)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn end(&mut self) -> io::Result<Changes> {
        self.note_strays()?;
        let (paths, mut lines) = (std::mem::take(&mut self.noted), Vec::new());
        let repositories: HashSet<_> = paths.keys().filter_map(|path| repository::around(path)).collect();
        for path in paths.into_keys() {
            let Ok(Some(node)) = Node::at(&path) else { continue };
            // Its removal has failed, or it has another name, and later writes must not reach the store.
            if let Some((content, keeping @ Keeping::Linked, _)) =
                self.files.get_mut(&Stamp::of(&node.metadata).identity)
            {
                std::fs::remove_file(self.shelf.content(*content))?;
                *keeping = Keeping::InPlace;
                // Compilers move their caches by linking, and those are not worth a copy.
                lines.extend(
                    (content.spare || self.shelf.copy(*content, &node).is_err())
                        .then_some(Line::Stays(*content)),
                );
            }
            lines.push(Line::After(path.into(), Stamp::of(&node.metadata)));
        }
        lines.extend(
            repositories.into_iter().map(|own| Line::Repository(own.clone().into(), repository::state(&own))),
        );
        self.write(lines.into_iter().chain([Line::End]))?;
        let mut changes = Changes::open(&self.room.store, &self.run).map_err(io::Error::other)?.cursory();
        self.write(changes.mark_same().into_iter().map(|path| Line::Same(path.into())))?;
        self.shelf.note_sizes(self.room.own);
        Ok(changes)
    }
}
