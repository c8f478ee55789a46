//! The caller's descriptors, where the supervisor can copy them and where a container's profile refuses that.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, openat};
use nix::sys::stat::{Mode, fstat};

use super::call::{Call, Result};
use super::object::{HANDLE, Object, identity, kind};
use crate::family::named_field;
use crate::sys;

impl Call<'_> {
    /// A duplicate of one of the caller's descriptors.
    pub(super) fn duplicate(&self, fd: i32) -> Result<OwnedFd> {
        // A process's descriptors are its first thread's, which may have ended.
        let thread = sys::process::open_thread(self.tid).or_else(|_| self.process().map(|own| own.1))?;
        sys::process::copy_descriptor(thread.as_fd(), fd)
    }

    /// A duplicate if there can be one, or else a handle on the same object.
    pub(super) fn handle_on(&self, fd: i32) -> Result<OwnedFd> {
        if self.mediator.copies_descriptors {
            return self.duplicate(fd);
        }
        let name = self.proc_name(format_args!("fd/{fd}"));
        openat(&self.mediator.proc, &*name, HANDLE, Mode::empty())
            .map_err(|errno| if errno == Errno::ENOENT { Errno::EBADF } else { errno })
    }

    /// The same, with the flags that the caller has it open with.
    fn opened(&self, fd: i32) -> Result<(OwnedFd, OFlag)> {
        let handle = self.handle_on(fd)?;
        if self.mediator.copies_descriptors {
            return fcntl(&handle, FcntlArg::F_GETFL).map(|flags| (handle, OFlag::from_bits_retain(flags)));
        }
        let about = self.proc_file(&format!("fdinfo/{fd}"))?;
        let ours = std::fs::read(format!("/proc/self/fdinfo/{}", handle.as_raw_fd()));
        // Another thread could have put another object under that number.
        let place = |about: &[u8]| named_field(about, "mnt_id", 10).zip(named_field(about, "ino", 10));
        let is_same = ours.is_ok_and(|ours| place(&ours).is_some() && place(&ours) == place(&about));
        let flags = named_field(&about, "flags", 8).filter(|_| is_same).ok_or(Errno::EBADF)?;
        Ok((handle, OFlag::from_bits_retain(flags as i32)))
    }

    /// What one of the caller's descriptors refers to.
    pub(super) fn held(&self, fd: i32) -> Result<Object> {
        let (fd, held) = self.opened(fd)?;
        Ok(Object { held, ..self.identify(fd)? })
    }

    /// A descriptor that writes where the caller's does.
    pub(super) fn writer(&self, fd: i32) -> Result<OwnedFd> {
        let (handle, flags) = self.opened(fd)?;
        if self.mediator.copies_descriptors {
            return Ok(handle);
        }
        let stat = fstat(&handle)?;
        let is_same = |own: &&OwnedFd| fstat(own).is_ok_and(|own| identity(&own) == identity(&stat));
        if !flags.intersects(OFlag::O_WRONLY | OFlag::O_RDWR) {
            return Err(Errno::EBADF);
        } else if let Some(own) = self.mediator.error_stream.as_ref().filter(is_same) {
            return own.try_clone().map_err(|_| Errno::EMFILE);
        } else if kind(&stat) == libc::S_IFREG && !flags.contains(OFlag::O_APPEND) {
            // Opened again, it would have an offset of its own.
            return Err(Errno::EBADF);
        }
        self.mediator.reopen(handle, OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_NONBLOCK | OFlag::O_NOCTTY)
    }
}
