//! Changing the mode, owner, times, size or extended attributes of an object.

use std::ffi::CString;
use std::os::fd::AsFd;

use box_core::paths::within;
use box_core::{FileOperation, Outcome};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag};
use nix::sys::stat::{FchmodatFlags, Mode, fchmodat};
use nix::unistd::{Gid, Uid, fchownat, ftruncate, truncate};

use super::call::{Call, Reply, Result};
use super::object::{Name, Object, Origin};
use crate::sys;

// From linux/limits.h.
const XATTR_NAME_MAX: usize = 255;
const XATTR_SIZE_MAX: u64 = 65536;

pub(super) enum Subject {
    /// With the call's `AT_` flags.
    Path(Name, i32),
    Descriptor(i32),
}

pub(super) enum Change {
    Mode(u32),
    Owner(u32, u32),
    Times(Option<[i64; 4]>),
    Size(i64),
    SetAttribute { name: CString, value: Vec<u8>, flags: i32 },
    RemoveAttribute(CString),
}

impl Call<'_> {
    /// Two times in argument `index`, whose fractions are `unit` nanoseconds.
    pub(super) fn times(&self, index: usize, unit: i64) -> Result<Change> {
        if self.args[index] == 0 {
            return Ok(Change::Times(None));
        }
        let [access, a, change, b] = self.words(self.args[index])?;
        Ok(Change::Times(Some([access, a.saturating_mul(unit), change, b.saturating_mul(unit)])))
    }

    fn attribute_name(&self) -> Result<CString> {
        CString::new(self.string(self.args[1], XATTR_NAME_MAX + 1, Errno::ERANGE)?).map_err(|_| Errno::EINVAL)
    }

    pub(super) fn new_attribute(&self) -> Result<Change> {
        if self.args[3] > XATTR_SIZE_MAX {
            return Err(Errno::E2BIG);
        }
        let value = self.bytes(self.args[2], self.args[3] as usize)?;
        Ok(Change::SetAttribute { name: self.attribute_name()?, value, flags: self.int(4) })
    }

    pub(super) fn old_attribute(&self) -> Result<Change> {
        self.attribute_name().map(Change::RemoveAttribute)
    }

    pub(super) fn change(&self, subject: Subject, change: Change) -> Result<Reply> {
        if matches!(change, Change::Size(..0)) {
            return Err(Errno::EINVAL);
        }
        let still = self.mediator.fixtures.still();
        let object = match &subject {
            Subject::Path(name, flags) => self.object_at(name, *flags)?.0,
            Subject::Descriptor(fd) => {
                Some(self.held(*fd)?).filter(|own| !own.held.contains(OFlag::O_PATH)).ok_or(Errno::EBADF)?
            }
        };
        let resizing = matches!(change, Change::Size(_));
        // The kernel allows this only through a descriptor that is open for writing.
        let through_descriptor = resizing && matches!(subject, Subject::Descriptor(_));
        if through_descriptor && !(object.is_held_for_writing() && object.is(libc::S_IFREG)) {
            return Err(Errno::EINVAL);
        }
        let operation = if resizing { FileOperation::WriteContent } else { FileOperation::SetPermissions };

        let mut permits = self.permits()?;
        match object.origin {
            Origin::Inherited if through_descriptor => {}
            // The stream was handed in to be read or written. The file itself is not granted.
            Origin::Inherited if object.path.is_absolute() => return Err(Errno::EPERM),
            // As with reopening it, a file with no name here yields no more than its descriptor does.
            Origin::Nameless if resizing && !through_descriptor && !object.is_held_for_writing() => {
                return Err(Errno::EACCES);
            }
            _ if within(&object.path, "/proc") => return Err(Errno::EPERM),
            _ if object.stat.st_nlink == 0 || !object.path.is_absolute() => {}
            // Whoever may write through the descriptor has been asked already.
            _ if through_descriptor => {
                self.spare_own_files(operation, &object.path, &object.stat)?;
                permits.need_vetted(operation, &object.path)?
            }
            _ => permits.need_on(operation, &object.path, &object.stat)?,
        }
        drop(still);
        if resizing {
            self.mediator.before_writing(&object);
        }
        permits.perform(Outcome::Completed, || match change {
            Change::Size(size) if through_descriptor && self.mediator.copies_descriptors => {
                ftruncate(&object.fd, size).map(|()| Reply::Done)
            }
            change => match self.apply(&object, change) {
                // The file's mode refuses our handle. Whatever descriptor the kernel finds, the caller could write to.
                Err(Errno::EACCES) if through_descriptor => Ok(Reply::Continue),
                applied => applied.map(|()| Reply::Done),
            },
        })
    }

    fn apply(&self, object: &Object, change: Change) -> Result<()> {
        match change {
            Change::Mode(_) if object.is(libc::S_IFLNK) => Err(Errno::EOPNOTSUPP),
            Change::Mode(mode) => {
                let mode = Mode::from_bits_truncate(mode);
                fchmodat(
                    &self.mediator.own_descriptors,
                    &*object.handle(),
                    mode,
                    FchmodatFlags::FollowSymlink,
                )
            }
            Change::Owner(user, group) => {
                let (user, group) = (Some(Uid::from_raw(user)), Some(Gid::from_raw(group)));
                fchownat(&object.fd, "", user, group, AtFlags::AT_EMPTY_PATH)
            }
            Change::Times(times) => sys::file::set_times(object.fd.as_fd(), times),
            Change::Size(size) => truncate(&*object.full_handle(), size),
            Change::SetAttribute { name, value, flags } => {
                sys::file::set_attribute(&object.full_handle(), &name, &value, flags)
            }
            Change::RemoveAttribute(name) => sys::file::remove_attribute(&object.full_handle(), &name),
        }
    }
}
