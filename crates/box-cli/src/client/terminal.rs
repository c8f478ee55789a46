//! Relays between the user's terminal and the sandbox's own.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::termios::{OutputFlags, SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, tcgetpgrp};

const CHUNK: usize = 16 << 10;
/// More than a terminal can hold, so that leaving ends even if something keeps writing.
const MAX_FINAL_CHUNKS: usize = 256;

/// Whether nothing else is using the terminal: no pipeline, and not in the background.
pub fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal() && is_foreground(&io::stdin())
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
}

impl Terminal {
    pub fn new(inner: OwnedFd, foreground: bool) -> io::Result<Self> {
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        let first = |streams: [std::os::fd::BorrowedFd; 3]| {
            let stream = streams.into_iter().find(IsTerminal::is_terminal).ok_or(io::ErrorKind::NotFound)?;
            stream.try_clone_to_owned().map(File::from)
        };
        fcntl(&inner, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let mut terminal = Self {
            inner: inner.into(),
            keyboard: first([stdin.as_fd(), stdout.as_fd(), stderr.as_fd()])?,
            screen: first([stdout.as_fd(), stderr.as_fd(), stdin.as_fd()])?,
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

    pub fn give_back(&mut self) {
        for _ in 0..MAX_FINAL_CHUNKS {
            if !self.show() {
                break;
            }
        }
        if let Some(settings) = self.saved.take() {
            let _ = tcsetattr(&self.keyboard, SetArg::TCSADRAIN, &settings);
        }
    }

    pub fn resize(&self) {
        let _ = box_sandbox::copy_window_size(self.screen.as_fd(), self.inner.as_fd());
    }

    /// The inner terminal, and then the keyboard if it is to be read.
    pub fn sources(&self) -> Vec<PollFd<'_>> {
        if !self.inner_open {
            return Vec::new();
        }
        let room = if self.typed.is_empty() { PollFlags::empty() } else { PollFlags::POLLOUT };
        let mut sources = vec![PollFd::new(self.inner.as_fd(), PollFlags::POLLIN | room)];
        if self.saved.is_some() && self.keyboard_open && self.typed.is_empty() {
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
        self.show();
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
        let mut rest = &output[..];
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
        true
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.give_back();
    }
}
