//! The user's terminal as a run has found it, for a client that is killed before it can put that back.

use std::io::IsTerminal;
use std::os::fd::OwnedFd;

use nix::sys::termios::{LocalFlags, SetArg, Termios, tcgetattr, tcsetattr};

pub(super) struct TerminalMode(OwnedFd, Termios);

impl TerminalMode {
    pub fn of(streams: &[OwnedFd]) -> Option<Self> {
        let terminal = streams.iter().find(|own| own.is_terminal())?;
        Some(Self(terminal.try_clone().ok()?, tcgetattr(terminal).ok()?))
    }

    /// Unless a shell has set its own already.
    pub fn restore(self) {
        let cooked = LocalFlags::ICANON | LocalFlags::ECHO | LocalFlags::ISIG;
        if tcgetattr(&self.0).is_ok_and(|now| !now.local_flags.intersects(cooked)) {
            let _ = tcsetattr(&self.0, SetArg::TCSANOW, &self.1);
        }
    }
}
