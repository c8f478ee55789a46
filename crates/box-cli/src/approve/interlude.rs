//! The questions of runs that have no terminal of their own, put on their client's.

use std::io;
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::Asking;
use super::screen::Screen;
use crate::box_dir::BoxDir;
use crate::client::window_size;
use crate::error::{During, Error};

#[derive(Default)]
pub struct Interlude {
    /// One for each run that has questions. The first has the screen.
    waiting: Vec<Asking>,
    screen: Option<Screen>,
}

impl Interlude {
    pub fn add(&mut self, box_dir: &BoxDir, run: String) {
        if self.waiting.iter().all(|own| own.run.as_ref() != Some(&run)) {
            self.waiting.push(Asking::new(box_dir.clone(), Some(run)));
        }
    }

    /// If so, nothing else may be printed, and [`Self::tend`] is due at each tick.
    pub fn is_on(&self) -> bool {
        self.screen.is_some()
    }

    pub fn tend(&mut self) -> Result<(), Error> {
        let (keyboard, mut keys) = (io::stdin(), [0; 4096]);
        let is_ready =
            || poll(&mut [PollFd::new(keyboard.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1);
        let mut typed =
            if self.is_on() && is_ready() { nix::unistd::read(&keyboard, &mut keys).unwrap_or(0) } else { 0 };
        while let Some(asking) = self.waiting.first_mut() {
            asking.tend(&keys[..std::mem::take(&mut typed)])?;
            if let Some(prompt) = &asking.prompt {
                let screen =
                    self.screen.take().map_or_else(Screen::take, Ok).during("cannot set up the terminal")?;
                let size = window_size(keyboard.as_fd());
                return self.screen.insert(screen).draw(&prompt.lines(size), size).during("cannot draw");
            }
            self.waiting.remove(0);
        }
        self.screen = None;
        Ok(())
    }
}
