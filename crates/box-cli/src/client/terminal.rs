//! Relays between the user's terminal and the sandbox's own.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::termios::{OutputFlags, SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, tcgetpgrp};

use super::aside::Aside;
use crate::approve::{Prompt, paint};

const CHUNK: usize = 16 << 10;
/// More than a terminal can hold, so that leaving ends even if something keeps writing.
const MAX_FINAL_CHUNKS: usize = 256;

/// Whether nothing else is using the terminal: no pipeline, and not in the background.
pub fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal() && is_foreground(&io::stdin())
}

/// Whether a person is at the keyboard, whatever becomes of the output.
pub fn is_attended() -> bool {
    io::stdin().is_terminal()
        && (io::stdout().is_terminal() || io::stderr().is_terminal())
        && is_foreground(&io::stdin())
}

/// Its rows and columns.
pub fn window_size(terminal: BorrowedFd) -> (usize, usize) {
    let size = box_sandbox::window_size(terminal).ok().filter(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or((24, 80), |size| (size.ws_row.into(), size.ws_col.into()))
}

/// A terminal that is not our controlling one has no job control to respect.
fn is_foreground(terminal: &impl AsFd) -> bool {
    tcgetpgrp(terminal).ok().is_none_or(|group| group == getpgrp())
}

/// Dropping it passes on what output is left and restores the user's terminal.
pub struct Terminal {
    inner: File,
    keyboard: File,
    screen: File,
    /// Whether the workload should have the keyboard.
    wanted: bool,
    /// The user's settings, while they are replaced by raw mode.
    saved: Option<Termios>,
    typed: Vec<u8>,
    inner_open: bool,
    keyboard_open: bool,
    aside: Aside,
    /// While a question is shown: what has been drawn, and whether the workload had the keyboard before.
    asking: Option<(String, bool)>,
    /// What has been typed at a question, which the workload never gets.
    pub answer: Vec<u8>,
}

impl Terminal {
    pub fn new(inner: OwnedFd, foreground: bool) -> io::Result<Self> {
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        let first = |streams: [BorrowedFd; 3]| {
            let stream = streams.into_iter().find(IsTerminal::is_terminal).ok_or(io::ErrorKind::NotFound)?;
            stream.try_clone_to_owned().map(File::from)
        };
        fcntl(&inner, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let screen = first([stdout.as_fd(), stderr.as_fd(), stdin.as_fd()])?;
        let mut terminal = Self {
            aside: Aside::new(window_size(screen.as_fd())),
            asking: None,
            answer: Vec::new(),
            inner: inner.into(),
            keyboard: first([stdin.as_fd(), stdout.as_fd(), stderr.as_fd()])?,
            screen,
            wanted: false,
            saved: None,
            typed: Vec::new(),
            inner_open: true,
            keyboard_open: true,
        };
        if foreground {
            terminal.take();
        }
        Ok(terminal)
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted
    }

    pub fn awaits_foreground(&self) -> bool {
        self.wanted && self.keyboard_open && self.saved.is_none()
    }

    /// Enters raw mode. In the background the kernel stops us here, as it would have the workload.
    pub fn take(&mut self) {
        self.wanted = true;
        if self.saved.is_some() || nix::sys::termios::tcdrain(&self.keyboard).is_err() {
            return;
        }
        let Ok(settings) = tcgetattr(&self.keyboard) else { return };
        let mut raw = settings.clone();
        cfmakeraw(&mut raw);
        // Later commands of a pipeline write to the terminal too.
        if !io::stdout().is_terminal() {
            raw.output_flags = settings.output_flags;
        }
        if tcsetattr(&self.keyboard, SetArg::TCSANOW, &raw).is_ok() {
            self.saved = Some(settings);
        }
        self.resize();
    }

    /// Shows a question in place of the workload's screen, or with `None` that screen again.
    pub fn present(&mut self, prompt: Option<&Prompt>) {
        match (prompt, self.asking.take()) {
            (None, None) => {}
            (None, Some((_, wanted))) => {
                let (restored, held) = self.aside.leave();
                self.write(restored.as_bytes());
                self.aside.passes(&held);
                self.write(&held);
                self.answer.clear();
                if !wanted {
                    self.give_back();
                    self.wanted = false;
                }
            }
            (Some(prompt), shown) => {
                let (before, wanted) = shown.unwrap_or_else(|| {
                    let (wanted, entering) = (self.wanted, self.aside.enter());
                    self.take();
                    self.write(entering.as_bytes());
                    (String::new(), wanted)
                });
                let size = window_size(self.screen.as_fd());
                let now = paint(&prompt.lines(size), size);
                if now != before {
                    self.write(now.as_bytes());
                }
                self.asking = Some((now, wanted));
            }
        }
    }

    pub fn give_back(&mut self) {
        self.present(None);
        for _ in 0..MAX_FINAL_CHUNKS {
            if !self.show() {
                break;
            }
        }
        if let Some(settings) = self.saved.take() {
            let _ = tcsetattr(&self.keyboard, SetArg::TCSADRAIN, &settings);
        }
    }

    pub fn resize(&mut self) {
        self.aside.resize(window_size(self.screen.as_fd()));
        let _ = box_sandbox::copy_window_size(self.screen.as_fd(), self.inner.as_fd());
    }

    /// The inner terminal, and then the keyboard if it is to be read.
    pub fn sources(&self) -> Vec<PollFd<'_>> {
        if !self.inner_open {
            return Vec::new();
        }
        let output = if self.aside.has_room() { PollFlags::POLLIN } else { PollFlags::empty() };
        let room = if self.typed.is_empty() { PollFlags::empty() } else { PollFlags::POLLOUT };
        let mut sources = vec![PollFd::new(self.inner.as_fd(), output | room)];
        if self.saved.is_some() && self.keyboard_open && (self.typed.is_empty() || self.aside.is_aside()) {
            sources.push(PollFd::new(self.keyboard.as_fd(), PollFlags::POLLIN));
        }
        sources
    }

    /// Moves whatever can be moved without waiting.
    pub fn relay(&mut self, keyboard_ready: bool) {
        if self.awaits_foreground() && is_foreground(&self.keyboard) {
            self.take();
        }
        if keyboard_ready {
            let mut keys = [0; CHUNK];
            match self.keyboard.read(&mut keys) {
                Ok(length @ 1..) if self.aside.is_aside() => self.answer.extend(&keys[..length]),
                Ok(length @ 1..) => self.typed.extend(&keys[..length]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                _ => self.keyboard_open = false,
            }
        }
        if !self.typed.is_empty()
            && let Ok(length) = self.inner.write(&self.typed)
        {
            self.typed.drain(..length);
        }
        if self.aside.has_room() {
            self.show();
        }
    }

    /// Passes one chunk of output on. False if there was none.
    fn show(&mut self) -> bool {
        let mut chunk = [0; CHUNK];
        let mut output = match self.inner.read(&mut chunk) {
            Ok(length @ 1..) => chunk[..length].to_vec(),
            ended => {
                self.inner_open &= ended.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
                return false;
            }
        };
        // Both terminals would add a carriage return to each line.
        let translates =
            |settings: Termios| settings.output_flags.contains(OutputFlags::OPOST | OutputFlags::ONLCR);
        if tcgetattr(&self.screen).is_ok_and(translates) {
            let mut next = chunk[1..output.len()].iter();
            output.retain(|&byte| (byte, next.next()) != (b'\r', Some(&b'\n')));
        }
        if self.aside.passes(&output) {
            self.write(&output);
        }
        true
    }

    fn write(&mut self, mut rest: &[u8]) {
        while !rest.is_empty() {
            match self.screen.write(rest) {
                Ok(length) => rest = &rest[length..],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let _ =
                        poll(&mut [PollFd::new(self.screen.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE);
                }
                // The terminal has hung up, which the workload learns by SIGHUP.
                Err(_) => break,
            }
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.give_back();
        let leftovers = self.aside.leftovers();
        self.write(leftovers.as_bytes());
    }
}
