//! From a call's number and registers to the operation that it asks for.

#![allow(non_upper_case_globals)] // The names of system calls are libc's.

use box_core::FileOperation;
use libc::*;
use nix::errno::Errno;
use nix::unistd::AccessFlags;

use super::attributes::{Change, Subject};
use super::call::{Call, Reply, Result};
use super::entries::Creation;
use super::object::{Name, Object, Origin};
use crate::filter::{SYS_FCHMODAT2, SYS_RENAMEAT};

impl Call<'_> {
    /// A path in argument `index`, relative to the working directory.
    fn name(&self, index: usize) -> Result<Name> {
        Ok(self.redirect(Name { directory: AT_FDCWD, path: self.path(index)? }))
    }

    /// A directory descriptor in argument `index`, and a path in the next.
    fn name_at(&self, index: usize) -> Result<Name> {
        Ok(self.redirect(Name { directory: self.int(index), path: self.path(index + 1)? }))
    }

    /// With no mounts, a few well-known paths lead to the annex.
    pub(super) fn redirect(&self, name: Name) -> Name {
        let stand_in = self.mediator.rules.view().stand_in(&name.path);
        Name { path: stand_in.map_or(name.path, |own| own.into_os_string().into_encoded_bytes()), ..name }
    }

    /// Makes the answer for a whole path agree with what opening it would find. Nothing depends on it.
    fn access(&self, path: Vec<u8>, mode: i32) -> Result<Reply> {
        let view = self.mediator.rules.view();
        if let Some(own) = view.stand_in(&path) {
            return nix::unistd::access(&own, AccessFlags::from_bits_retain(mode)).map(|()| Reply::Done);
        }
        let is_lacking = |object: Object| {
            let operation =
                if object.is(S_IFDIR) { FileOperation::Enumerate } else { FileOperation::ReadContent };
            object.origin == Origin::Named && view.lacks(operation, &object.path)
        };
        let name = Name { directory: AT_FDCWD, path };
        let lacks = name.path.starts_with(b"/") && self.walk(true).object(&name).is_ok_and(is_lacking);
        if lacks { Err(Errno::ENOENT) } else { Ok(Reply::Continue) }
    }

    pub(super) fn dispatch(&self) -> Result<Reply> {
        let int = |index| self.int(index);
        let mode = |index| self.int(index) as u32;
        let by_path = |flags| Ok::<_, Errno>(Subject::Path(self.name(0)?, flags));
        let by_path_at = |flags| Ok::<_, Errno>(Subject::Path(self.name_at(0)?, flags));
        let by_descriptor = || Subject::Descriptor(int(0));
        match self.number {
            SYS_openat => self.open(&self.name_at(0)?, int(2), mode(3), None),
            SYS_openat2 => self.open_how(&self.name_at(0)?, self.args[2], self.args[3]),

            SYS_mkdirat => self.create(&self.name_at(0)?, Creation::Directory(mode(2))),
            SYS_mknodat => self.create(&self.name_at(0)?, Creation::Node(mode(2), mode(3).into())),
            SYS_symlinkat => self.create(&self.name_at(1)?, Creation::Symlink(self.path(0)?)),
            SYS_linkat => self.link(&self.name_at(0)?, &self.name_at(2)?, int(4)),
            SYS_unlinkat => self.remove(&self.name_at(0)?, int(2)),
            SYS_RENAMEAT => self.rename(&self.name_at(0)?, &self.name_at(2)?, 0),
            SYS_renameat2 => self.rename(&self.name_at(0)?, &self.name_at(2)?, mode(4)),

            SYS_fchmod => self.change(by_descriptor(), Change::Mode(mode(1))),
            SYS_fchmodat => self.change(by_path_at(0)?, Change::Mode(mode(2))),
            SYS_FCHMODAT2 => self.change(by_path_at(int(3))?, Change::Mode(mode(2))),
            SYS_fchown => self.change(by_descriptor(), Change::Owner(mode(1), mode(2))),
            SYS_fchownat => self.change(by_path_at(int(4))?, Change::Owner(mode(2), mode(3))),
            SYS_utimensat if self.args[1] == 0 && int(0) != AT_FDCWD && int(3) != 0 => Err(Errno::EINVAL),
            SYS_utimensat => self.change(self.times_subject(int(3))?, self.times(2, 1)?),
            SYS_truncate => self.change(by_path(0)?, Change::Size(self.args[1] as i64)),
            SYS_ftruncate => self.change(by_descriptor(), Change::Size(self.args[1] as i64)),
            SYS_setxattr => self.change(by_path(0)?, self.new_attribute()?),
            SYS_lsetxattr => self.change(by_path(AT_SYMLINK_NOFOLLOW)?, self.new_attribute()?),
            SYS_fsetxattr => self.change(by_descriptor(), self.new_attribute()?),
            SYS_removexattr => self.change(by_path(0)?, self.old_attribute()?),
            SYS_lremovexattr => self.change(by_path(AT_SYMLINK_NOFOLLOW)?, self.old_attribute()?),
            SYS_fremovexattr => self.change(by_descriptor(), self.old_attribute()?),

            SYS_execve => self.launch(&Name { directory: AT_FDCWD, path: self.path(0)? }, self.args[1], 0),
            SYS_execveat => {
                self.launch(&Name { directory: int(0), path: self.path(1)? }, self.args[2], int(4))
            }
            SYS_set_tid_address => Ok(Reply::Continue),
            SYS_exit_group => Ok(self.exit(int(0) & 0xff)),

            SYS_connect => self.connect(),
            SYS_bind => self.bind(),
            SYS_sendto => self.send_to(),
            SYS_sendmsg => self.send_message(),
            SYS_sendmmsg => self.send_messages(),
            SYS_clone => Ok(self.share_descriptors()),

            // These stop only in Landlock mode.
            SYS_socket => self.new_socket(),
            SYS_listen => self.listen(),
            SYS_faccessat | SYS_faccessat2 => self.access(self.path(1)?, int(2)),
            SYS_setsid | SYS_setpgid => self.regroup(),
            SYS_kill => self.act_on_group(int(0)),
            SYS_fcntl => self.act_on_group(int(2)),
            SYS_setpriority | SYS_ioprio_set => self.act_on(int(1)),
            SYS_tkill | SYS_tgkill | SYS_rt_sigqueueinfo | SYS_rt_tgsigqueueinfo => self.act_on(int(0)),
            SYS_prlimit64
            | SYS_sched_setaffinity
            | SYS_sched_setattr
            | SYS_sched_setparam
            | SYS_sched_setscheduler => self.act_on(int(0)),
            _ => self.dispatch_older(),
        }
    }

    /// With no path, these calls act on the descriptor.
    fn times_subject(&self, flags: i32) -> Result<Subject> {
        if self.args[1] == 0 && self.int(0) != AT_FDCWD {
            return Ok(Subject::Descriptor(self.int(0)));
        }
        Ok(Subject::Path(self.name_at(0)?, flags))
    }

    /// The forms without a directory descriptor, which newer architectures do not have.
    #[cfg(target_arch = "x86_64")]
    fn dispatch_older(&self) -> Result<Reply> {
        let mode = |index| self.int(index) as u32;
        let by_path = |flags| Ok::<_, Errno>(Subject::Path(self.name(0)?, flags));
        match self.number {
            SYS_open => self.open(&self.name(0)?, self.int(1), mode(2), None),
            SYS_access => self.access(self.path(0)?, self.int(1)),
            SYS_creat => self.open(&self.name(0)?, O_CREAT | O_WRONLY | O_TRUNC, mode(1), None),
            SYS_mkdir => self.create(&self.name(0)?, Creation::Directory(mode(1))),
            SYS_mknod => self.create(&self.name(0)?, Creation::Node(mode(1), mode(2).into())),
            SYS_symlink => self.create(&self.name(1)?, Creation::Symlink(self.path(0)?)),
            SYS_link => self.link(&self.name(0)?, &self.name(1)?, 0),
            SYS_unlink => self.remove(&self.name(0)?, 0),
            SYS_rmdir => self.remove(&self.name(0)?, AT_REMOVEDIR),
            SYS_rename => self.rename(&self.name(0)?, &self.name(1)?, 0),
            SYS_chmod => self.change(by_path(0)?, Change::Mode(mode(1))),
            SYS_chown => self.change(by_path(0)?, Change::Owner(mode(1), mode(2))),
            SYS_lchown => self.change(by_path(AT_SYMLINK_NOFOLLOW)?, Change::Owner(mode(1), mode(2))),
            SYS_utimes => self.change(by_path(0)?, self.times(1, 1000)?),
            SYS_futimesat => self.change(self.times_subject(0)?, self.times(2, 1000)?),
            SYS_utime => {
                let seconds = (self.args[1] != 0).then(|| self.words(self.args[1])).transpose()?;
                self.change(
                    by_path(0)?,
                    Change::Times(seconds.map(|[access, change]| [access, 0, change, 0])),
                )
            }
            _ => Err(Errno::ENOSYS),
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn dispatch_older(&self) -> Result<Reply> {
        Err(Errno::ENOSYS)
    }
}
