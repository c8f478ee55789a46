//! The commonest call by far: reading a file that no rule refuses or remembers, by a plain path.
//!
//! The path is judged first and then opened once, with links refused, where the general way pins
//! the object and opens it again.

use std::os::fd::{AsFd, OwnedFd};

use box_core::FileOperation;
use box_core::paths::within;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, OpenHow, ResolveFlag, fcntl, openat2};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::fstat;

use super::call::{Call, Result};
use super::object::{Name, into_path, kind};
use super::walk::plain_path;

/// The flags of an open that only reads.
const READING: OFlag = OFlag::O_CLOEXEC
    .union(OFlag::O_NOCTTY)
    .union(OFlag::O_NONBLOCK)
    .union(OFlag::O_NOFOLLOW)
    .union(OFlag::O_DIRECTORY);

impl Call<'_> {
    /// `None` if this is not such an open, or if anything about it needs a closer look.
    pub(super) fn read_directly(&self, name: &Name, flags: OFlag) -> Option<Result<OwnedFd>> {
        let mediator = self.mediator;
        if !READING.contains(flags) || matches!(name.path.last()?, b'/' | b'.') {
            return None;
        }
        let still = mediator.fixtures.still();
        let base = if name.path[0] == b'/' { b"/".to_vec() } else { self.base_path(name.directory).ok()? };
        let path = into_path(plain_path(base, &name.path)?);
        let passes = |operation| {
            !mediator.rules.view().lacks(operation, &path)
                && mediator
                    .rules
                    .request(operation, &path)
                    .is_none_or(|request| mediator.actor.passes_unnoticed(request))
        };
        let content = !flags.contains(OFlag::O_DIRECTORY);
        // Opening a device has effects, and these are the only places that have any.
        if within(&path, "/dev") || within(&path, "/proc") || (content && !passes(FileOperation::ReadContent))
        {
            return None;
        }
        // Nothing has to be confirmed: the descriptor goes only to a call that is still waiting.
        let how = OpenHow::new()
            .flags(flags | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)
            .resolve(ResolveFlag::RESOLVE_NO_SYMLINKS | ResolveFlag::RESOLVE_IN_ROOT);
        let file = match openat2(&*mediator.tether.root, &path, how) {
            Err(Errno::ENOENT) => return Some(Err(Errno::ENOENT)),
            opened => opened.ok()?,
        };
        let kind = kind(&fstat(&file).ok()?);
        if kind == libc::S_IFDIR && !passes(FileOperation::Enumerate) {
            return None;
        }
        drop(still);
        if flags.contains(OFlag::O_NONBLOCK) {
            return Some(Ok(file));
        }
        let waited = if kind == libc::S_IFIFO { self.await_writer(&file) } else { Ok(()) };
        Some(waited.and_then(|()| fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))).map(|_| file))
    }

    /// Waits as a blocking open of a FIFO would have: until a writer has it open, or has had.
    fn await_writer(&self, fifo: &OwnedFd) -> Result<()> {
        self.blocking(|| {
            match poll(&mut [PollFd::new(fifo.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO)? {
                0 => self.mediator.reopen(fifo, OFlag::empty()).map(drop),
                _ => Ok(()),
            }
        })
    }
}
