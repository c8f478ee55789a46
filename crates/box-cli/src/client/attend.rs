//! Stands in for a workload until it ends: signals go to it, and its stops and status become ours.

use std::os::fd::AsFd;

use box_core::Fit;
use box_core::text::printable;
use box_sandbox::{Channel, Control};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, killpg, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::getpgrp;

use super::terminal::Terminal;
use crate::approve::{Asking, TICK_MS};
use crate::box_dir::BoxDir;
use crate::error::{During, Error, say};
use crate::protocol::{Event, Start};

/// A terminal sends these to a whole job, and a shell expects its children to get them too.
const TO_GROUP: [Signal; 5] = [SIGINT, SIGQUIT, SIGTSTP, SIGCONT, SIGWINCH];
const TO_WORKLOAD: [Signal; 5] = [SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGALRM];
/// A shell's `fg` sends no signal to a job that is already running.
const FOREGROUND_POLL_MS: u8 = 100;

pub enum Ending {
    Exited(u8),
    NotATable,
    Disconnected,
}

struct Attendant<'a> {
    channel: &'a Channel,
    terminal: Option<Terminal>,
    /// While the run is paused: the terminal, which is the person's again.
    paused: Option<Option<Terminal>>,
    box_dir: Option<&'a BoxDir>,
    /// While the run has questions.
    asking: Option<Asking>,
}

/// Only a client outside every sandbox has a `box_dir`, and so can answer questions.
pub fn attend(channel: &Channel, start: &Start, box_dir: Option<&BoxDir>) -> Result<Ending, Error> {
    let forwarded: SigSet = TO_GROUP.into_iter().chain(TO_WORKLOAD).collect();
    let signals =
        SignalFd::with_flags(&forwarded, SfdFlags::SFD_CLOEXEC).during("cannot watch for signals")?;
    let before =
        forwarded.thread_swap_mask(nix::sys::signal::SigmaskHow::SIG_BLOCK).during("cannot block signals")?;
    let ending =
        Attendant { channel, terminal: None, paused: None, box_dir, asking: None }.run(start, &signals);
    // An alias may go on to run another program, which must not inherit the mask.
    if matches!(ending, Ok(Ending::NotATable)) {
        before.thread_set_mask().during("cannot unblock signals")?;
    }
    ending
}

impl Attendant<'_> {
    fn run(mut self, start: &Start, signals: &SignalFd) -> Result<Ending, Error> {
        loop {
            let mut sources =
                [self.channel.as_fd(), signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN)).to_vec();
            sources.extend(self.terminal.iter().flat_map(Terminal::sources));
            let waiting = self.terminal.as_ref().is_some_and(Terminal::awaits_foreground);
            let patience = self.asking.as_ref().map(|_| TICK_MS).or(waiting.then_some(FOREGROUND_POLL_MS));
            match poll(&mut sources, patience.map_or(PollTimeout::NONE, Into::into)) {
                Err(Errno::EINTR) => continue,
                polled => polled.during("cannot wait for the run")?,
            };
            let ready: Vec<_> = sources.iter().map(|source| source.any().unwrap_or(true)).collect();
            if let Some(terminal) = &mut self.terminal {
                terminal.relay(ready.get(3) == Some(&true));
            }
            self.tend_questions();
            if ready[1]
                && let Ok(Some(signal)) = signals.read_signal()
            {
                match Signal::try_from(signal.ssi_signo as i32).during("unknown signal")? {
                    // A workload that is stopped cannot end by itself.
                    signal @ (SIGINT | SIGQUIT | SIGTERM | SIGHUP) if self.paused.is_some() => {
                        return Ok(Ending::Exited(128 + signal as u8));
                    }
                    signal => self.forward(signal),
                }
            }
            if !ready[0] {
                continue;
            }
            let Ok(Some((event, mut descriptors))) = self.channel.receive() else {
                return Ok(Ending::Disconnected);
            };
            match event {
                Event::Accepted | Event::Recorded(_) | Event::Answer(_) => {}
                Event::Asked(run) if self.asking.is_none() => {
                    self.asking = self.box_dir.map(|own| Asking::new(own.clone(), Some(run)))
                }
                Event::Asked(_) => {}
                Event::Refitted(fit) => self.refit(fit, start),
                Event::Remark(text) => self.remark(&text, start),
                Event::Notice(_) if start.quiet => {}
                Event::Notice(text) => {
                    self.terminal = None;
                    crate::error::notice(&text);
                }
                Event::Summary(lines) => {
                    self.terminal = None;
                    lines.iter().filter(|_| !start.quiet).for_each(|line| say(format_args!("{line}")));
                }
                Event::Started => {
                    let terminal = descriptors.pop().map(|inner| Terminal::new(inner, start.foreground));
                    self.terminal = terminal.transpose().during("cannot set up the terminal")?;
                }
                Event::Stopped { signal } => self.mirror_stop(Signal::try_from(signal).unwrap_or(SIGSTOP)),
                Event::Exited { status } => return Ok(Ending::Exited(status)),
                Event::Failed { message, status } => return Err(Error::Relayed { message, status }),
                Event::NotATable => return Ok(Ending::NotATable),
            }
        }
    }

    fn tend_questions(&mut self) {
        let Some((asking, terminal)) = self.asking.as_mut().zip(self.terminal.as_mut()) else { return };
        // If the supervisor has gone, the next read says so.
        let tended = asking.tend(&std::mem::take(&mut terminal.answer));
        self.asking.take_if(|asking| tended.is_err() || asking.prompt.is_none());
        terminal.present(self.asking.as_ref().and_then(|asking| asking.prompt.as_ref()));
    }

    /// A screen that the workload is drawing on is left alone. `box status` says the same.
    fn remark(&self, text: &str, start: &Start) {
        if !start.quiet && !self.terminal.as_ref().is_some_and(Terminal::is_wanted) {
            crate::error::notice(text);
        }
    }

    fn refit(&mut self, fit: Fit, start: &Start) {
        if let Fit::Paused(why) = &fit {
            self.terminal.iter_mut().for_each(Terminal::give_back);
            self.paused.get_or_insert(self.terminal.take());
            return say(format_args!(
                "this run is paused: {}. Undo the edit to go on, or end it and start again",
                printable(why)
            ));
        } else if let Some(terminal) = self.paused.take() {
            say(format_args!("this run goes on"));
            self.terminal = terminal;
            self.terminal.iter_mut().for_each(|terminal| terminal.relay(false));
        }
        if let Fit::RestartNeeded(why) = &fit {
            self.remark(&format!("restart needed: {why}"), start);
        }
    }

    fn send(&self, control: Control) {
        // If the supervisor has gone, the next read says so.
        let _ = self.channel.send(&control, &[]);
    }

    fn forward(&mut self, signal: Signal) {
        if let (SIGWINCH, Some(terminal)) = (signal, &mut self.terminal) {
            // The inner terminal signals its own foreground job.
            terminal.resize();
            if terminal.is_wanted() {
                return;
            }
        }
        self.send(Control::Signal { signal: signal as i32, group: TO_GROUP.contains(&signal) });
    }

    fn mirror_stop(&mut self, signal: Signal) {
        let owned = self.terminal.as_ref().is_some_and(Terminal::is_wanted);
        match (signal, &mut self.terminal) {
            // In a pipeline or in the background, the terminal is taken only when the workload asks.
            (SIGTTIN | SIGTTOU, Some(terminal)) => {
                terminal.take();
                self.send(Control::Foreground);
            }
            // A debugger or the like, inside, may continue it without us.
            (SIGSTOP | SIGTTIN | SIGTTOU, _) if !owned => return,
            _ => {
                self.terminal.iter_mut().for_each(Terminal::give_back);
                // Ctrl-Z reached only the inner terminal, so the rest of our job has yet to stop.
                let _ = if owned { killpg(getpgrp(), SIGTSTP) } else { raise(SIGTSTP) };
                let stop = SigSet::from(SIGTSTP);
                let _ = stop.thread_unblock().and_then(|()| stop.thread_block());
                self.terminal.iter_mut().for_each(|terminal| terminal.relay(false));
            }
        }
        self.send(Control::Signal { signal: SIGCONT as i32, group: true });
    }
}
