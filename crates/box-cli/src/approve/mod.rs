//! Answering a box's questions: `box approve`, and what a run's terminal and `box watch` share.

mod interlude;
mod prompt;
mod screen;
mod watch;

use std::time::{Duration, Instant};

use box_core::approvals::{Answer, Question, Shelves};

pub use self::interlude::Interlude;
pub use self::prompt::{Prompt, paint};
use crate::arguments::ApproveOptions;
use crate::box_dir::BoxDir;
use crate::client::{Consulted, consult};
use crate::error::{Error, say};
use crate::invocation::Invocation;
use crate::output::print_each;
use crate::protocol::Errand;

/// How often a prompt is looked after, and how often the supervisor is asked what is waiting.
pub const TICK_MS: u8 = 50;
const LOOK_EVERY: Duration = Duration::from_millis(200);

fn pending(box_dir: &BoxDir, run: Option<&str>, limit: usize) -> Result<(Vec<Question>, usize), Error> {
    Ok(match consult(box_dir, || Ok(Errand::Pending { run: run.map(String::from), limit }))? {
        Consulted::Answer(pending) => pending,
        Consulted::Idle(_) => Default::default(),
    })
}

/// Returns the ids of the rules that the answer has become.
fn answer(box_dir: &BoxDir, id: &str, answer: Answer) -> Result<Vec<String>, Error> {
    match consult(box_dir, || Ok(Errand::Answer(id.into(), answer)))? {
        Consulted::Answer(saved) => Ok(saved),
        Consulted::Idle(_) => Err(box_core::approvals::Error::NotPending(id.into()).into()),
    }
}

/// Puts the oldest question before the person, until none is left.
pub struct Asking {
    box_dir: BoxDir,
    /// `None` takes every run's.
    run: Option<String>,
    pub prompt: Option<Prompt>,
    looked: Option<Instant>,
}

impl Asking {
    pub fn new(box_dir: BoxDir, run: Option<String>) -> Self {
        Self { box_dir, run, prompt: None, looked: None }
    }

    /// Takes what has been typed, which may be nothing.
    pub fn tend(&mut self, keys: &[u8]) -> Result<(), Error> {
        if let Some(prompt) = &mut self.prompt
            && let Some(given) = prompt.press(keys)
        {
            prompt.note = answer(&self.box_dir, &prompt.question.id, given)
                .err()
                .map(|error| error.to_string())
                .unwrap_or_default();
            self.looked = None;
        }
        if self.looked.is_none_or(|time| time.elapsed() > LOOK_EVERY) {
            let (mut oldest, count) = pending(&self.box_dir, self.run.as_deref(), 1)?;
            self.prompt = oldest.pop().map(|question| {
                match self.prompt.take().filter(|shown| shown.question.id == question.id) {
                    Some(mut shown) => {
                        (shown.question, shown.others) = (question, count - 1);
                        shown
                    }
                    None => Prompt::new(question, count - 1),
                }
            });
            self.looked = Some(Instant::now());
        }
        Ok(())
    }
}

impl Invocation {
    pub fn approve(&self, options: &ApproveOptions) -> Result<u8, Error> {
        let (box_dir, json) = (self.box_dir()?, options.format.json);
        let shelves = || self.config().map(|config| Shelves::new(&config));
        match (&options.id, &options.revoke) {
            (_, Some(id)) => shelves()?.revoke(id)?,
            (Some(id), _) => {
                let saved = answer(
                    &box_dir,
                    id,
                    Answer {
                        allow: !options.deny,
                        rule: options.scope.0.map(|scope| (scope, options.reach)),
                    },
                )?;
                saved.iter().for_each(|id| say(format_args!("saved as {id}")));
            }
            _ if options.saved => print_each(&shelves()?.list(), json)?,
            _ => match pending(&box_dir, None, usize::MAX)?.0 {
                none if none.is_empty() && !json => say(format_args!("nothing is waiting")),
                questions => print_each(&questions, json)?,
            },
        }
        Ok(0)
    }
}
