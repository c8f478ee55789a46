//! Carries a run on: starts the steps that are ready, ends those that have lost their purpose, and notes each result.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use box_core::config::Overrides;
use box_core::text::printable_lines;
use box_sandbox::Channel;
use box_workflow::journal::{End, Entry, Journal};
use box_workflow::{Outcome, Progress, Ready};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::agents::Agents;
use super::console::Console;
use super::step::Step;
use crate::approve::TICK_MS;
use crate::box_dir::BoxDir;
use crate::error::{During, Error};
use crate::invocation::Invocation;
use crate::output::print;
use crate::protocol::{Errand, Job, Start};

/// `EX_TEMPFAIL`.
const PAUSED: u8 = 75;
const ENDING: [Signal; 4] = [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGHUP];

/// What a run's steps are started with.
pub(super) struct Setting<'a> {
    pub invocation: &'a Invocation,
    pub box_dir: BoxDir,
    pub agents: Agents,
    pub flags: Overrides,
    /// Apart from its job.
    pub start: Start,
    /// Keeps the supervisor, and so the loaded policy and history, from one step to the next.
    pub hold: Channel,
}

pub(super) struct Runner<'a> {
    pub setting: Setting<'a>,
    pub progress: Progress<'a>,
    pub journal: Journal,
    pub console: Console,
}

impl Setting<'_> {
    fn start(&self, ready: &Ready) -> Result<Step, Error> {
        let agent = &self.agents[ready.agent];
        let flags = Overrides {
            program: agent.command.first().cloned(),
            read_only: agent.read_only,
            ..self.flags.clone()
        };
        let start =
            Start { job: Job::Step(agent.command.iter().map(Into::into).collect()), ..self.start.clone() };
        Step::start(&self.box_dir, &Errand::Run(self.invocation.opening(flags)?.into(), start.into()), ready)
    }

    /// Returns once the supervisor has let go, so that the next command does not find the box in use.
    fn release(&self) {
        self.hold.finish_sending();
        let _ = self.hold.receive::<serde_json::Value>();
    }
}

impl Runner<'_> {
    /// Returns the exit status.
    pub fn run(mut self) -> Result<u8, Error> {
        let driven = self.drive();
        self.console.end_questions();
        self.setting.release();
        let again = format!("To go on: box workflow resume {}", self.journal.run.id);
        let signal = driven.inspect_err(|_| self.console.show("", &format!("interrupted. {again}")))?;
        let (end, status, words) = match self.progress.outcome().cloned() {
            Some(Outcome::Completed(output)) => {
                self.journal.add(&Entry::Stopped(End::Completed(output.to_string())))?;
                self.console.progress("", "completed");
                let shown =
                    if io::stdout().is_terminal() { printable_lines(&output) } else { output.to_string() };
                return if shown.is_empty() { Ok(0) } else { print(&shown).map(|()| 0) };
            }
            Some(Outcome::Failed(failure)) => (End::Failed(failure.clone()), failure.status, failure.why),
            Some(Outcome::Paused(why)) => (End::Paused(why.clone()), PAUSED, format!("paused: {why}")),
            None => (End::Cancelled, 128 + signal.unwrap_or(Signal::SIGTERM) as u8, "cancelled".into()),
        };
        self.journal.add(&Entry::Stopped(end))?;
        self.console.show("", &format!("{}. {again}", words.lines().next().unwrap_or_default()));
        Ok(status)
    }

    /// Until no step is left. Returns the signal that has cancelled the run, if one has.
    fn drive(&mut self) -> Result<Option<Signal>, Error> {
        let ending: SigSet =
            ENDING.into_iter().filter(|&own| !self.setting.start.inheritance.ignores(own)).collect();
        let signals =
            ending.thread_block().and_then(|()| SignalFd::with_flags(&ending, SfdFlags::SFD_NONBLOCK));
        let signals = signals.during("cannot watch for signals")?;
        let (mut steps, mut cancelled) = (Vec::new(), None);
        loop {
            self.schedule(&mut steps, cancelled.is_some())?;
            if steps.is_empty() {
                return Ok(cancelled);
            }
            let stops =
                [signals.as_fd(), self.journal.cancellation()].into_iter().filter(|_| cancelled.is_none());
            let stops = stops.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let mut sources: Vec<_> = stops.chain(steps.iter().flat_map(Step::sources)).collect();
            match poll(
                &mut sources,
                if self.console.questions.is_on() { TICK_MS.into() } else { PollTimeout::NONE },
            ) {
                Err(Errno::EINTR) => continue,
                polled => polled.during("cannot wait for the steps")?,
            };
            if cancelled.is_none() && sources[..2].iter().any(|source| source.any().unwrap_or(true)) {
                let signal = signals
                    .read_signal()
                    .ok()
                    .flatten()
                    .and_then(|own| (own.ssi_signo as i32).try_into().ok());
                cancelled = signal.or(Some(Signal::SIGTERM));
            }
            for mut step in std::mem::take(&mut steps) {
                let entry = step.tend(&self.setting.box_dir, &mut self.console)?;
                entry.iter().try_for_each(|entry| {
                    self.journal.add(entry).map(|()| entry.apply(&mut self.progress))
                })?;
                match entry {
                    Some(Entry::Ended { end, .. }) => self.announce(&step, &end),
                    _ => steps.push(step),
                }
            }
            self.console.tend()?;
        }
    }

    fn schedule(&mut self, steps: &mut Vec<Step>, cancelled: bool) -> Result<(), Error> {
        let ready = if cancelled { Vec::new() } else { self.progress.ready() };
        let is_idle = |step: &&mut Step| !step.is_dying() && ready.iter().all(|own| own.label != step.label);
        steps.iter_mut().filter(is_idle).for_each(|step| step.kill(End::Cancelled));
        // A branch that has lost must not still be at work when the next step begins.
        if steps.iter().any(Step::is_dying) {
            return Ok(());
        }
        for own in ready {
            if steps.iter().all(|step| step.label != own.label) {
                let limit = if self.setting.agents[own.agent].read_only { ", read-only" } else { "" };
                self.console
                    .progress(&format!("{}: ", own.label), &format!("started ({}{limit})", own.agent));
                steps.push(self.setting.start(&own)?);
            }
        }
        Ok(())
    }

    fn announce(&mut self, step: &Step, end: &End) {
        let (lead, seconds) = (format!("{}: ", step.label), step.began.elapsed().as_secs_f64());
        match end {
            End::Completed(_) => self.console.progress(&lead, &format!("completed in {seconds:.1} s")),
            End::Failed(failure) => {
                self.console.show(&format!("{} | ", step.label), &step.last_words());
                self.console.show(&lead, &format!("failed: {}", failure.why));
            }
            End::Paused(_) | End::Cancelled => self.console.progress(&lead, "cancelled"),
        }
    }
}
