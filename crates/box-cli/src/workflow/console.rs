//! What a workflow says while it runs. Recipes and steps are strangers, so each line is made harmless.

use std::collections::BTreeSet;

use box_core::text::printable_lines;

use crate::approve::Interlude;
use crate::error::{Error, say};

#[derive(Default)]
pub(super) struct Console {
    pub quiet: bool,
    pub questions: Interlude,
    /// Lines that wait for a question to leave the screen.
    held: Vec<String>,
    noticed: BTreeSet<String>,
}

impl Console {
    pub fn new(quiet: bool) -> Self {
        Self { quiet, ..Self::default() }
    }

    /// Every line starts with `lead`, so that none can pass for the box's own.
    pub fn show(&mut self, lead: &str, text: &str) {
        self.held.extend(printable_lines(text).lines().map(|line| format!("{lead}{line}")));
        self.flush();
    }

    pub fn progress(&mut self, lead: &str, text: &str) {
        if !self.quiet {
            self.show(lead, text);
        }
    }

    /// Each step would be given the same.
    pub fn notice(&mut self, text: &str) {
        if self.noticed.insert(text.into()) {
            self.progress("notice: ", text);
        }
    }

    pub fn tend(&mut self) -> Result<(), Error> {
        self.questions.tend().map(|()| self.flush())
    }

    /// Gives the terminal back, whatever is waiting.
    pub fn end_questions(&mut self) {
        self.questions = Interlude::default();
        self.flush();
    }

    fn flush(&mut self) {
        if !self.questions.is_on() {
            self.held.drain(..).for_each(|line| say(format_args!("{line}")));
        }
    }
}
