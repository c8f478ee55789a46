//! Holds all the sandboxes of one run to its `[limits]`.

use std::io;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use box_core::config::{Containment, Limits};
use parking_lot::Mutex;

use crate::cgroup::Cgroup;
use crate::sys;
use crate::tether::Tether;

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Init counts too, and a run must be able to pass its limit to be seen doing so.
const HEADROOM: u64 = 16;

pub struct Warden {
    limits: Limits,
    cgroup: Option<Cgroup>,
    began: Instant,
    charges: Mutex<Charges>,
}

#[derive(Default)]
struct Charges {
    tethers: Vec<Weak<Tether>>,
    /// The one that has been reached.
    reached: Option<Limits>,
}

impl Warden {
    pub fn new(limits: Limits) -> Self {
        let measures = limits.memory.or(limits.processes).is_some();
        let cgroup = measures.then(|| Cgroup::create(&limits).ok()).flatten();
        Self { limits, cgroup, began: Instant::now(), charges: Mutex::default() }
    }

    /// Its limits and what enforces them, if it has any.
    pub fn describe(&self) -> Option<String> {
        let means = if self.cgroup.is_some() { "cgroup v2" } else { "a watchdog that looks every 100 ms" };
        (self.limits != Limits::default()).then(|| format!("{}, by {means}", self.limits))
    }

    /// Takes in a sandbox whose workload has yet to be launched.
    pub(crate) fn admit(&self, tether: &Arc<Tether>) -> io::Result<()> {
        let mut charges = self.charges.lock();
        if charges.reached.is_some() {
            return Err(io::Error::from_raw_os_error(libc::ECANCELED));
        }
        charges.tethers.retain(|own| own.strong_count() > 0);
        charges.tethers.push(Arc::downgrade(tether));
        match (&self.cgroup, self.limits.processes) {
            (Some(cgroup), _) => cgroup.add(tether.workload.pid),
            // The kernel counts each user namespace apart, so a burst of forks gets no further than this.
            (None, Some(count)) if tether.containment == Containment::Namespaces => {
                let limit = |new| sys::process::limit(tether.workload.pid, libc::RLIMIT_NPROC, new);
                let most = limit(None)?.0.min(count.saturating_add(HEADROOM));
                Ok(limit(Some((most, most))).map(drop)?)
            }
            (None, _) => Ok(()),
        }
    }

    /// Does `work`, and ends every sandbox if a limit is reached meanwhile. Also returns that limit.
    pub fn over<T>(&self, work: impl FnOnce() -> T) -> io::Result<(T, Option<Limits>)> {
        if self.limits == Limits::default() {
            return Ok((work(), None));
        }
        let (working, done) = channel::<()>();
        let result = std::thread::scope(|scope| {
            let watch = move || {
                while done.recv_timeout(LOOK_EVERY) == Err(RecvTimeoutError::Timeout) {
                    self.look();
                }
            };
            std::thread::Builder::new().spawn_scoped(scope, watch)?;
            let result = work();
            drop(working);
            io::Result::Ok(result)
        })?;
        // The kernel may have ended it before the next look.
        let refused = self.cgroup.as_ref().and_then(|cgroup| self.passed(cgroup.refusals(), false));
        Ok((result, self.charges.lock().reached.or(refused)))
    }

    fn look(&self) {
        let Limits { memory, processes, time } = self.limits;
        let living = |charges: &Charges| charges.tethers.iter().filter_map(Weak::upgrade).collect::<Vec<_>>();
        let over = match &self.cgroup {
            Some(cgroup) => cgroup.refusals(),
            None if memory.or(processes).is_none() => (false, false),
            None => {
                let tethers = living(&self.charges.lock());
                let [bytes, count] = [memory, processes].map(|limit| limit.unwrap_or(u64::MAX));
                let used = tethers.iter().map(|own| own.usage(bytes / tethers.len() as u64));
                let used = used.fold((0, 0), |sum, own| (sum.0 + own.0, sum.1 + own.1));
                (used.0 > count, used.1 > bytes)
            }
        };
        let mut charges = self.charges.lock();
        charges.reached =
            charges.reached.or(self.passed(over, time.is_some_and(|time| self.began.elapsed() >= time)));
        if charges.reached.is_some() {
            living(&charges).iter().for_each(|tether| tether.cut());
        }
    }

    fn passed(&self, (threads, memory): (bool, bool), time: bool) -> Option<Limits> {
        let Limits { memory: bytes, processes: count, time: duration } = self.limits;
        let passed = Limits {
            memory: bytes.filter(|_| memory),
            processes: count.filter(|_| threads),
            time: duration.filter(|_| time),
        };
        Some(passed).filter(|passed| *passed != Limits::default())
    }
}
