//! The threads that receive calls. There is always one spare, so a blocked call stalls no other.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::thread::JoinHandleExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::pthread::pthread_kill;
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use super::Mediator;
use super::call::Call;
use crate::sys;

/// Interrupts a worker's blocking call.
pub(super) const WAKE: Signal = Signal::SIGURG;
/// More calls than this at once wait for a worker.
const MAX_WORKERS: usize = 2048;
/// Workers beyond this many idle ones leave.
const MAX_IDLE: usize = 4;

#[derive(Default)]
pub(super) struct Workers {
    threads: Mutex<Vec<JoinHandle<()>>>,
    idle: AtomicUsize,
    stopping: AtomicBool,
}

impl Mediator {
    pub(super) fn start_workers(self: &Arc<Self>) -> io::Result<()> {
        sys::process::interrupt_on(WAKE)?;
        self.add_worker()
    }

    fn add_worker(self: &Arc<Self>) -> io::Result<()> {
        let mut threads = self.workers.threads.lock();
        threads.retain(|thread| !thread.is_finished());
        if threads.len() < MAX_WORKERS {
            let mediator = self.clone();
            let builder = box_core::policy::thread().name("mediator".into());
            self.workers.idle.fetch_add(1, SeqCst);
            let thread = builder.spawn(move || mediator.work());
            threads.push(thread.inspect_err(|_| _ = self.workers.idle.fetch_sub(1, SeqCst))?);
        }
        Ok(())
    }

    fn work(self: Arc<Self>) {
        // A worker acts for the sandbox, so it needs a umask of its own and must have no more
        // privilege than the sandbox has, even where box runs as root.
        super::umask::unshare_umask();
        sys::process::drop_capabilities().expect("a thread can always give up its capabilities");
        let workers = &self.workers;
        while !workers.stopping.load(SeqCst) {
            let notification = match self.listener.receive() {
                Ok(notification) => notification,
                Err(Errno::EINTR) => continue,
                Err(Errno::ENOENT) if !self.is_deserted() => continue,
                Err(_) => break,
            };
            if workers.idle.fetch_sub(1, SeqCst) == 1
                && let Err(error) = self.add_worker()
            {
                tracing::warn!("cannot add a mediator thread: {error}");
            }
            // One that is leaving must never count as idle, or each could leave its place to the others.
            let (mut stays, one_more) = (false, |idle| (idle < MAX_IDLE).then_some(idle + 1));
            Call::new(&self, &notification)
                .serve(|| stays = workers.idle.fetch_update(SeqCst, SeqCst, one_more).is_ok());
            if !stays {
                return;
            }
        }
        workers.idle.fetch_sub(1, SeqCst);
    }

    fn is_deserted(&self) -> bool {
        let mut listener = [PollFd::new(self.listener.as_fd(), PollFlags::empty())];
        poll(&mut listener, PollTimeout::ZERO).is_ok()
            && listener[0].revents().is_some_and(|own| own.contains(PollFlags::POLLHUP))
    }

    /// Waits for the workers to leave. Before Linux 6.11 they stay in `receive` unless woken.
    pub fn stop(&self) {
        self.workers.stopping.store(true, SeqCst);
        loop {
            let mut threads = self.workers.threads.lock();
            threads.retain(|thread| !thread.is_finished());
            if threads.is_empty() {
                return;
            }
            for thread in threads.iter() {
                let _ = pthread_kill(thread.as_pthread_t(), WAKE);
            }
            drop(threads);
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
