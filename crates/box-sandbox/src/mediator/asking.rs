//! Calls whose verdict is a question.
//!
//! Such a call is abandoned, so that it holds no lock and pins nothing while it waits. With the answer it
//! starts again, and an answer holds only for the very request that was asked about.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use box_core::approvals::{Answers, Context};
use box_core::{Action, Denial};
use nix::unistd::Pid;

use super::call::{Call, Reply, Result};

/// How long a shim has to start the real program under its own approval.
const HANDOVER: Duration = Duration::from_secs(10);
/// The signals by which a caller gives up. Others wait, since few programs expect an open or a launch to be interrupted.
const GIVING_UP: [i32; 5] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGALRM, libc::SIGTERM];

#[derive(Default)]
pub(super) struct Asking {
    /// Whether the call can start again.
    possible: Cell<bool>,
    answers: RefCell<Option<Answers>>,
    pub question: RefCell<Option<Denial>>,
    /// What the question is to show beside the request.
    pub detail: RefCell<Option<String>>,
    /// What would be put under each protected name. An answer holds for just this.
    pub shown: RefCell<HashMap<PathBuf, Vec<u8>>>,
    /// The names that it was not allowed to write.
    pub unwritten: RefCell<Vec<PathBuf>>,
}

impl Call<'_> {
    pub(super) fn dispatch_asking(&self) -> Result<Reply> {
        self.asking.possible.set(true);
        let reply = self.dispatch_until_answered();
        for path in self.asking.unwritten.take().iter().filter(|_| reply.is_err()) {
            let _still = self.mediator.fixtures.still();
            self.mediator.undo_removal(path);
        }
        reply
    }

    fn dispatch_until_answered(&self) -> Result<Reply> {
        loop {
            let reply = self.dispatch();
            let (Err(_), Some(question), Some(answers)) =
                (&reply, self.asking.question.take(), self.asking.answers.borrow().clone())
            else {
                return reply;
            };
            let context = Context { program: self.program(), arguments: self.asking.detail.take() };
            self.mediator.actor.ask(&question, &answers, context, &|| self.still_wanted().is_ok());
            self.still_wanted()?;
        }
    }

    /// Fails once the caller has been killed, or told to give up.
    pub(super) fn still_wanted(&self) -> Result<()> {
        self.confirm()?;
        self.heed_signals(GIVING_UP.iter().fold(0, |mask, signal| mask | 1 << (signal - 1)))
    }

    /// What has been said about this call, if its request can be asked about and so has `new` answers.
    pub(super) fn answers(&self, new: Option<Answers>) -> Option<Answers> {
        let new = new.filter(|_| self.asking.possible.get())?;
        Some(self.asking.answers.borrow_mut().get_or_insert(new).clone())
    }

    /// As [`Self::answers`], with what this process was allowed to launch a moment ago.
    pub(super) fn launch_answers(&self, process: Pid) -> Option<Answers> {
        let own = self.answers(self.mediator.actor.answers_for(Action::ShellSpawn))?;
        let earlier =
            self.mediator.approved.lock().remove(&process).filter(|(time, _)| time.elapsed() < HANDOVER);
        let all = earlier.map_or(own.clone(), |(_, earlier)| own.carry(&earlier));
        Some(self.asking.answers.borrow_mut().insert(all).clone())
    }

    pub(super) fn remember_approval(&self, process: Pid, answers: Answers) {
        let mut approved = self.mediator.approved.lock();
        approved.retain(|_, (time, _)| time.elapsed() < HANDOVER);
        approved.insert(process, (Instant::now(), answers));
    }

    pub(super) fn program(&self) -> Option<String> {
        self.program_path().ok().map(|path| String::from_utf8_lossy(&path).into())
    }
}
