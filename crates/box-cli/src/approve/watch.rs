//! `box watch`: the latest decisions, and each question as it comes.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;

use super::screen::Screen;
use super::{Asking, TICK_MS};
use crate::box_dir::BoxDir;
use crate::client::window_size;
use crate::error::{During, Error};
use crate::invocation::Invocation;
use crate::log::Follower;

impl Invocation {
    pub fn watch(&self) -> Result<u8, Error> {
        if !io::stdin().is_terminal() || !io::stdout().is_terminal() {
            return Err(Error::NoTerminal);
        }
        let box_dir = self.box_dir()?.create()?;
        let watching = File::create(box_dir.watchers()).and_then(|file| file.lock_shared().map(|()| file));
        let _watching = watching.during(box_dir.watchers().display())?;
        let ending: SigSet = [Signal::SIGTERM, Signal::SIGHUP, Signal::SIGINT].into_iter().collect();
        let signals =
            ending.thread_block().and_then(|()| SignalFd::new(&ending)).during("cannot watch for signals")?;
        let mut screen = Screen::take().during("cannot set up the terminal")?;
        watch(&box_dir, &signals, &mut screen).map(|()| 0)
    }
}

fn watch(box_dir: &BoxDir, signals: &SignalFd, screen: &mut Screen) -> Result<(), Error> {
    let (mut asking, mut follower) =
        (Asking::new(box_dir.clone(), None), Follower::latest(box_dir.records())?);
    let (mut decisions, mut denials, keyboard) = (Vec::new(), Vec::new(), io::stdin());
    loop {
        let (mut keys, mut sources) =
            ([0; 4096], [keyboard.as_fd(), signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let _ = poll(&mut sources, TICK_MS);
        let [typed, signalled] = sources.map(|source| source.any().unwrap_or(true));
        let keys = match typed.then(|| nix::unistd::read(&keyboard, &mut keys)) {
            None if !signalled => &[][..],
            Some(Ok(length @ 1..)) if !signalled => &keys[..length],
            _ => return Ok(()),
        };
        if asking.prompt.is_none() && matches!(keys, [b'q' | 3]) {
            return Ok(());
        }
        asking.tend(keys)?;
        let size = window_size(io::stdout().as_fd());
        follower.read(|line| {
            // A build's permits must not push a denial off the screen.
            denials.extend((line.split_whitespace().nth(1) == Some("deny")).then(|| line.clone()));
            decisions.push(line);
        })?;
        denials.drain(..denials.len().saturating_sub(size.0 / 4));
        decisions.drain(..decisions.len().saturating_sub(size.0.saturating_sub(4 + denials.len())));
        let heading = ["box watch: questions will appear here. q leaves.".to_owned(), String::new()];
        let between =
            [String::new(), if denials.is_empty() { "No denials." } else { "The last denials:" }.into()];
        let lines = asking.prompt.as_ref().map_or_else(
            || [&heading, &decisions[..], &between, &denials].concat(),
            |prompt| prompt.lines(size),
        );
        screen.draw(&lines, size).during("cannot draw")?;
    }
}
