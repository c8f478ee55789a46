//! Puts paths back as they were. It keeps a journal of its own, and so can be undone.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::stat::{Mode, SFlag, mkdirat, mknodat};
use nix::unistd::symlinkat;

use super::changes::{Change, Changes, look};
use super::format::{Content, Identity, Stamp};
use super::{Error, Journal, Store, repository};
use crate::place::{Node, Place};

/// How long a run that has just been killed is given to note its end.
const PATIENCE: Duration = Duration::from_secs(2);

/// Why a path was not put back.
#[derive(Debug, thiserror::Error)]
pub enum Left {
    #[error("it has changed since the run")]
    Later,
    #[error("its content was not kept")]
    NotKept,
    #[error("it is what a file that cannot be put back was moved to")]
    Moved,
    #[error("it holds something that was not removed")]
    NotEmpty,
    #[error("what is there now could not be kept")]
    Irreversible,
    #[error(transparent)]
    Failed(#[from] io::Error),
}

#[derive(Default)]
pub struct Restored {
    /// The id under which this can be undone.
    pub run: String,
    /// False if it has touched nothing.
    pub is_reversible: bool,
    /// Directories are not counted.
    pub count: usize,
    /// Later changes that were put back too.
    pub overwritten: BTreeSet<PathBuf>,
    pub left: BTreeMap<PathBuf, Left>,
}

struct Restoring<'a> {
    changes: &'a Changes,
    journal: Journal,
    /// Each directory is open to its owner until the end, when it gets this mode.
    modes: BTreeMap<&'a Path, u32>,
    /// Where each content has been put, for its other names.
    placed: HashMap<Content, &'a Path>,
}

impl Store {
    /// Waits a moment for each run that has changed something and has not ended.
    pub fn await_rest(&self) -> Result<(), Error> {
        let deadline = Instant::now() + PATIENCE;
        while let Some(run) = self.runs().into_iter().rfind(|run| self.shelf(run).is_live()) {
            if Instant::now() > deadline {
                return Err(Error::Running(run));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }
}

impl Changes {
    /// With `force`, also what has changed since the run.
    pub fn restore(&self, paths: &[PathBuf], force: bool) -> Result<Restored, Error> {
        let mut done = Restored { run: crate::records::new_run_id(), ..Restored::default() };
        let journal = Journal::undoing(&self.store, &done.run, &self.run);
        let mut work = Restoring { changes: self, journal, modes: BTreeMap::new(), placed: HashMap::new() };

        let mut wanted = Vec::new();
        for (path, entry) in &self.entries {
            let change = self.select(path, entry, paths);
            work.open_up(path);
            let Some(change) = change else { continue };
            let repository = repository::around(path).filter(|own| self.has_moved_on(own) != Some(false));
            let whole = repository
                .clone()
                .filter(|own| self.has_moved_on(own).is_some())
                .unwrap_or_else(|| path.clone());
            match change.is_later() {
                true if !force => _ = done.left.insert(whole, Left::Later),
                // A later commit may need it, and it does no harm.
                _ if repository.is_some() && entry.before.is_none() && repository::is_object(path) => {}
                _ if !change.is_kept() => _ = done.left.insert(change.path.into(), Left::NotKept),
                later => {
                    done.overwritten.extend(later.then_some(whole));
                    wanted.push(change);
                }
            }
        }
        let lost = done
            .left
            .keys()
            .filter_map(|path| self.entries.get(path))
            .filter(|own| self.earlier(own).is_none());
        let lost: HashSet<_> = lost.filter_map(|own| Some(own.content.and(own.before)?.identity)).collect();
        for change in
            wanted.extract_if(.., |change| change.entry.after.is_some_and(|own| lost.contains(&own.identity)))
        {
            done.overwritten.remove(change.path);
            done.left.insert(change.path.into(), Left::Moved);
        }
        let fetched: Vec<_> =
            wanted.iter().filter_map(|change| work.fetch(change).transpose()).collect::<Result<_, _>>()?;
        for change in wanted.iter().rev() {
            done.left.extend(work.clear(change).err().map(|why| (change.path.into(), why)));
        }
        wanted.retain(|change| !done.left.contains_key(change.path));
        for change in &wanted {
            match work.put(change) {
                Ok(()) => done.count += usize::from(!change.is_directory()),
                Err(why) => _ = done.left.insert(change.path.into(), why),
            }
        }
        // A moved file that has stayed where it is must not share what is written to it with the store.
        for (content, identity) in fetched {
            self.moved(identity).map_or(Ok(()), |file| self.shelf.copy(content, &file))?;
        }
        for (path, mode) in work.modes.into_iter().rev() {
            let set = look(path).filter(|own| own.metadata.is_dir()).map_or(Ok(()), |own| own.set_mode(mode));
            done.left.extend(set.err().map(|error| (path.into(), error.into())));
        }
        done.is_reversible = work.journal.end()?.changes.is_some();
        Ok(done)
    }
}

impl<'a> Restoring<'a> {
    fn note(&self, path: &Path) -> Result<(), Left> {
        self.journal.note(path, Path::new("/")).then_some(()).ok_or(Left::Irreversible)
    }

    fn keep(&self, path: &Path) -> Result<(), Left> {
        self.journal.before_removal(path).then_some(()).ok_or(Left::Irreversible)
    }

    fn open_up(&mut self, path: &'a Path) {
        if let Some(directory) =
            look(path).filter(|own| own.metadata.is_dir() && !own.metadata.mode() & 0o700 != 0)
            && self.note(path).is_ok()
            && directory.set_mode(directory.metadata.mode() | 0o700).is_ok()
        {
            self.modes.insert(path, directory.metadata.mode());
        }
    }

    /// Takes a file that the run has only moved into the store, since it is about to be removed from where it is.
    fn fetch(&self, change: &Change) -> io::Result<Option<(Content, Identity)>> {
        let (shelf, entry) = (&self.changes.shelf, change.entry);
        let stays = entry.before.zip(change.now).is_some_and(|(before, now)| before.identity == now.identity);
        let content = entry.content.filter(|&own| !stays && !shelf.content(own).exists());
        let Some((content, file)) = content.and_then(|own| Some((own, self.changes.earlier(entry)?))) else {
            return Ok(None);
        };
        shelf
            .link(content, &file)
            .or_else(|_| shelf.copy(content, &file))
            .map(|()| entry.before.map(|own| (content, own.identity)))
    }

    /// Removes what is in the way.
    fn clear(&self, change: &Change) -> Result<(), Left> {
        self.note(change.path)?;
        let fits = |now: &Stamp| {
            change.entry.before.is_some_and(|before| before.kind() == now.kind())
                && change.entry.target.is_none()
        };
        let Some(now) = change.now.filter(|now| !fits(now)) else { return Ok(()) };
        self.keep(change.path)?;
        Place::at(change.path)?.remove(now.is_directory()).map_err(|error| match error.kind() {
            io::ErrorKind::DirectoryNotEmpty => Left::NotEmpty,
            _ => error.into(),
        })
    }

    fn put(&mut self, change: &Change<'a>) -> Result<(), Left> {
        let (path, entry) = (change.path, change.entry);
        let Some(before) = entry.before else { return Ok(()) };
        let (place, present) = (Place::at(path)?, Node::at(path)?);
        let (directory, name) = (&place.directory, &*place.name);
        match (&entry.target, entry.content, &present) {
            (Some(target), ..) => return Ok(symlinkat(target, directory, name).map_err(io::Error::from)?),
            (_, Some(_), Some(file)) if self.changes.has_same_bytes(entry, file) => {}
            (_, Some(content), _) => self.write(change, content, before, &place, present)?,
            (_, _, Some(_)) => {}
            _ if before.is_directory() => mkdirat(directory, name, Mode::S_IRWXU).map_err(io::Error::from)?,
            _ => mknodat(directory, name, SFlag::from_bits_retain(before.kind()), Mode::empty(), 0)
                .map_err(io::Error::from)?,
        }
        if before.is_directory() {
            self.modes.insert(path, before.mode);
            return Ok(());
        }
        Ok(Node::at(path)?.map_or(Ok(()), |node| node.set_mode(before.mode))?)
    }

    /// The file gets the present time, so that a build does not take its own results for newer.
    fn write(
        &mut self,
        change: &Change<'a>,
        content: Content,
        before: Stamp,
        place: &Place,
        present: Option<Node>,
    ) -> Result<(), Left> {
        let source = self.changes.earlier(change.entry).ok_or(Left::NotKept)?;
        if source.metadata.mode() & 0o400 == 0 {
            source.set_mode(source.metadata.mode() | 0o400)?;
        }
        let (copy, shared) =
            (|mut file: File| io::copy(&mut source.read()?, &mut file).map(|_| file), before.links > 1);
        // Its other names were changed along with it.
        if let Some(file) =
            present.filter(|file| shared && Stamp::of(&file.metadata).identity == before.identity)
        {
            self.journal
                .before_writing(Node::at(change.path)?.ok_or(io::ErrorKind::NotFound.into()))
                .then_some(())
                .ok_or(Left::Irreversible)?;
            file.set_mode(before.mode | 0o200)?;
            return Ok(copy(file.open(File::options().write(true).truncate(true))?).map(drop)?);
        }
        self.keep(change.path)?;
        let first = self.placed.get(&content).and_then(|path| look(path));
        let twin = first.as_ref().or((shared && source.metadata.nlink() > 1).then_some(&source));
        place.replace(|passing| match twin.is_some_and(|twin| twin.link(passing).is_ok()) {
            true => Ok(()),
            false => copy(passing.create()?)?.set_permissions(Permissions::from_mode(before.mode & 0o7777)),
        })?;
        self.placed.insert(content, change.path);
        Ok(())
    }
}
