//! One stopped call, and what can be learned about the thread that made it.

use std::cell::OnceCell;
use std::ffi::CString;
use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::LazyLock;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::sys::signal::{SigEvent, SigevNotify};
use nix::sys::stat::Mode;
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::time::ClockId;
use nix::unistd::{Pid, gettid};

use super::Mediator;
use super::asking::Asking;
use super::workers::WAKE;
use crate::sys;

pub(super) type Result<T> = nix::Result<T>;

pub(super) const PATH_MAX: usize = libc::PATH_MAX as usize;
/// Every page size is a multiple of this, so a read that stays inside it cannot half fail.
const PAGE: u64 = 4096;
/// How often a blocked operation looks at whether its caller still wants it.
const PATIENCE: Duration = Duration::from_millis(20);
/// The kernel's own code for "run the handler, then restart or fail with EINTR as it asks".
const ERESTARTSYS: i32 = 512;

pub(super) enum Reply {
    /// The call succeeded and returns 0.
    Done,
    /// It returns a count, or a descriptor that the caller has been given already.
    Value(i32),
    Descriptor {
        fd: OwnedFd,
        close_on_exec: bool,
    },
    /// The kernel runs the call. It reads the arguments again, so any arguments must be harmless.
    Continue,
}

pub(super) struct Call<'a> {
    pub mediator: &'a Mediator,
    id: u64,
    pub tid: Pid,
    pub number: libc::c_long,
    pub args: [u64; 6],
    status: OnceCell<Result<Status>>,
    /// Set when a signal for the caller has ended a blocking operation.
    restart: OnceCell<()>,
    pub asking: Asking,
}

/// The text of `/proc/TID/status`.
struct Status(Vec<u8>);

impl Status {
    /// The last value on the named line.
    fn number(&self, name: &str, radix: u32) -> Result<u64> {
        let mut lines = self.0.split(|&byte| byte == b'\n');
        let values = lines.find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b":\t"));
        let last =
            |values| u64::from_str_radix(std::str::from_utf8(values).ok()?.rsplit('\t').next()?, radix).ok();
        values.and_then(last).ok_or(Errno::EACCES)
    }
}

impl<'a> Call<'a> {
    pub fn new(mediator: &'a Mediator, notification: &libc::seccomp_notif) -> Self {
        Self {
            mediator,
            id: notification.id,
            tid: Pid::from_raw(notification.pid as i32),
            number: notification.data.nr.into(),
            args: notification.data.args,
            status: OnceCell::new(),
            restart: OnceCell::new(),
            asking: Asking::default(),
        }
    }

    /// `answering` is called just before the caller goes on, which it may do before this returns.
    pub fn serve(&self, answering: impl FnOnce()) {
        self.mediator.install_staged(Some(self));
        let reply = self.check_launch().and_then(|()| self.dispatch_asking());
        let (result, flags) = match reply {
            Ok(Reply::Done) => (Ok(0), 0),
            Ok(Reply::Value(number)) => (Ok(number), 0),
            Ok(Reply::Continue) => (Ok(0), libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Ok(Reply::Descriptor { fd, close_on_exec }) => {
                (self.inject(&fd, close_on_exec).map_err(|errno| errno as i32), 0)
            }
            Err(_) if self.restart.get().is_some() => (Err(ERESTARTSYS), 0),
            Err(errno) => (Err(errno as i32), 0),
        };
        answering();
        // An answer fails only when the caller has been killed.
        let _ = self.mediator.listener.respond(self.id, result, flags);
    }

    /// Proves that what has been read by thread id came from the caller. Needed before acting on it.
    pub fn confirm(&self) -> Result<()> {
        if self.mediator.listener.is_waiting(self.id) { Ok(()) } else { Err(Errno::ESRCH) }
    }

    pub fn int(&self, index: usize) -> i32 {
        self.args[index] as i32
    }

    pub fn read_into(&self, address: u64, buffer: &mut [u8]) -> Result<()> {
        if buffer.is_empty() {
            return Ok(());
        }
        let remote = [RemoteIoVec { base: address as usize, len: buffer.len() }];
        match process_vm_readv(self.tid, &mut [IoSliceMut::new(buffer)], &remote) {
            Ok(length) if length == remote[0].len => Ok(()),
            Ok(_) | Err(Errno::EFAULT) => Err(Errno::EFAULT),
            Err(_) => Err(Errno::EACCES),
        }
    }

    pub fn bytes(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read_into(address, &mut bytes).map(|()| bytes)
    }

    /// What is left of the page at `address`, up to `limit` bytes.
    pub fn page(&self, address: u64, limit: usize) -> Result<Vec<u8>> {
        self.bytes(address, limit.min((PAGE - address % PAGE) as usize))
    }

    pub fn words<const N: usize>(&self, address: u64) -> Result<[i64; N]> {
        let mut words = [[0; 8]; N];
        self.read_into(address, words.as_flattened_mut())?;
        Ok(words.map(i64::from_ne_bytes))
    }

    /// A C string that takes at most `limit` bytes with its NUL, or else fails with `too_long`.
    pub fn string(&self, address: u64, limit: usize, too_long: Errno) -> Result<Vec<u8>> {
        // Most strings are short, and copying is much of the cost.
        let mut text = self.page(address, limit.min(256))?;
        let mut searched = 0;
        loop {
            if let Some(end) = text[searched..].iter().position(|&byte| byte == 0) {
                text.truncate(searched + end);
                return Ok(text);
            }
            searched = text.len();
            if searched >= limit {
                return Err(too_long);
            }
            text.extend(self.page(address.wrapping_add(searched as u64), limit - searched)?);
        }
    }

    pub fn path(&self, index: usize) -> Result<Vec<u8>> {
        self.string(self.args[index], PATH_MAX, Errno::ENAMETOOLONG)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.confirm()?;
        let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        let written = process_vm_writev(self.tid, &[IoSlice::new(bytes)], &remote)?;
        if written == bytes.len() { Ok(()) } else { Err(Errno::EFAULT) }
    }

    /// Gives the caller a duplicate of `fd`, and returns its number there.
    pub fn inject(&self, fd: &OwnedFd, close_on_exec: bool) -> Result<i32> {
        let _together = Together::new(self.tid);
        self.mediator.listener.inject(self.id, fd.as_fd(), close_on_exec)
    }

    /// The name of one of the caller's entries, relative to the host's `/proc`.
    pub fn proc_name(&self, entry: impl std::fmt::Display) -> CString {
        CString::new(format!("{}/{entry}", self.tid)).unwrap_or_default()
    }

    /// What the caller is running.
    pub fn program_path(&self) -> Result<Vec<u8>> {
        sys::file::read_link(self.mediator.proc.as_fd(), &self.proc_name("exe"))
    }

    pub fn proc_file(&self, entry: &str) -> Result<Vec<u8>> {
        let file = openat(&self.mediator.proc, &*self.proc_name(entry), OFlag::O_CLOEXEC, Mode::empty())?;
        let mut content = Vec::with_capacity(2048);
        // `take` keeps the library from asking for a size that /proc does not know.
        File::from(file).take(u64::MAX).read_to_end(&mut content).map_err(|_| Errno::EACCES)?;
        Ok(content)
    }

    fn fresh_status(&self) -> Result<Status> {
        self.proc_file("status").map(Status)
    }

    fn status(&self, name: &str, radix: u32) -> Result<u64> {
        self.status.get_or_init(|| self.fresh_status()).as_ref().map_err(|errno| *errno)?.number(name, radix)
    }

    /// The caller's process and thread as the sandbox's own `/proc` numbers them.
    pub fn inner_ids(&self) -> Result<(u64, u64)> {
        Ok((self.status("NStgid", 10)?, self.status("NSpid", 10)?))
    }

    pub fn umask(&self) -> Result<u32> {
        self.status("Umask", 8).map(|mask| mask as u32)
    }

    /// The caller's process.
    pub fn process(&self) -> Result<(Pid, OwnedFd)> {
        let open = |pid| sys::process::open_pidfd(pid).map(|pidfd| (pid, pidfd));
        open(self.tid).or_else(|_| open(Pid::from_raw(self.status("Tgid", 10)? as i32)))
    }

    /// Runs an operation that may block, until it ends or the caller is killed or signalled.
    pub fn blocking<T>(&self, mut operation: impl FnMut() -> Result<T>) -> Result<T> {
        let _ticking = ticker()?;
        loop {
            match operation() {
                Err(Errno::EINTR) => self.confirm()?,
                result => return result,
            }
            self.heed_signals(u64::MAX)?;
        }
    }

    /// Fails if the caller has one of these signals to handle, and has its call restarted after that.
    pub fn heed_signals(&self, mask: u64) -> Result<()> {
        let status = self.fresh_status()?;
        let pending =
            |set| Ok::<_, Errno>(status.number(set, 16)? & mask & !status.number("SigBlk", 16)? != 0);
        // The kernel gives a process's signal to its first thread if that will take it. Only a
        // thread that really has a signal to handle may be given the restart code.
        let first = status.number("Tgid", 10)? == self.tid.as_raw() as u64;
        if pending("SigPnd")? || (first && pending("ShdPnd")?) {
            let _ = self.restart.set(());
            return Err(Errno::EINTR);
        }
        Ok(())
    }
}

/// Keeps a waiting caller and this worker on one processor.
///
/// Handing a descriptor over wakes each of them once, and the kernel would wake them on an idle
/// processor, which costs more than the whole of the rest. The caller runs no code meanwhile.
struct Together([(Pid, CpuSet); 2]);

impl Together {
    fn new(caller: Pid) -> Option<Self> {
        static OURS: LazyLock<Option<CpuSet>> = LazyLock::new(|| sched_getaffinity(Pid::this()).ok());
        let this = Pid::from_raw(0);
        let together = Self([(caller, sched_getaffinity(caller).ok()?), (this, (*OURS)?)]);
        let mut here = CpuSet::new();
        here.set(sched_getcpu().ok()?).ok()?;
        together
            .0
            .iter()
            .try_for_each(|(thread, _)| sched_setaffinity(*thread, &here))
            .ok()
            .map(|()| together)
    }
}

impl Drop for Together {
    fn drop(&mut self) {
        for (thread, processors) in &self.0 {
            // It fails only for a caller that has been killed.
            let _ = sched_setaffinity(*thread, processors);
        }
    }
}

/// Interrupts this thread's blocking calls at intervals, until it is dropped.
pub(super) fn ticker() -> Result<Timer> {
    let target = SigevNotify::SigevThreadId { signal: WAKE, thread_id: gettid().as_raw(), si_value: 0 };
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(target))?;
    timer.set(Expiration::Interval(PATIENCE.into()), TimerSetTimeFlags::empty())?;
    Ok(timer)
}
