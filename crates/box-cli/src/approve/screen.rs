//! The whole terminal, taken for a while.

use std::io::{self, IsTerminal, Write};

use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};

use super::paint;

/// The terminal in raw mode and on its second screen, until this is dropped.
pub(super) struct Screen {
    saved: Termios,
    painted: String,
}

impl Screen {
    pub fn take() -> io::Result<Self> {
        let saved = tcgetattr(io::stdin())?;
        let mut raw = saved.clone();
        cfmakeraw(&mut raw);
        tcsetattr(io::stdin(), SetArg::TCSANOW, &raw)?;
        show("\x1b[?1049h").map(|()| Self { saved, painted: String::new() })
    }

    pub fn draw(&mut self, lines: &[String], size: (usize, usize)) -> io::Result<()> {
        let before = std::mem::replace(&mut self.painted, paint(lines, size));
        if before == self.painted { Ok(()) } else { show(&self.painted) }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = show("\x1b[?1049l");
        let _ = tcsetattr(io::stdin(), SetArg::TCSADRAIN, &self.saved);
    }
}

fn show(text: &str) -> io::Result<()> {
    if !io::stdout().is_terminal() {
        return io::stderr().write_all(text.as_bytes());
    }
    io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush())
}
