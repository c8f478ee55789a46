//! An interactive shell on a real pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::{Winsize, openpty};
use nix::sys::termios::{Termios, tcgetattr};

use super::{PATIENCE, Project, Running};

pub struct Terminal {
    master: File,
    unread: String,
    display: vt100::Parser,
    _shell: Running,
}

fn open(rows: u16, columns: u16) -> [OwnedFd; 2] {
    let pair =
        openpty(Some(&Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }), None).unwrap();
    [pair.master, pair.slave]
        .map(|end| fcntl(&end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).map(|_| end).unwrap())
}

impl Terminal {
    pub fn new(project: &Project) -> Self {
        let [master, slave] = open(24, 80);
        let mut shell = project.command("env");
        shell
            .args(["--default-signal", "setsid", "--ctty", "bash", "--norc", "--noediting", "-i"])
            .env("PS1", "ready> ")
            .env("TERM", "xterm");
        shell.stdin(slave.try_clone().unwrap()).stdout(slave.try_clone().unwrap()).stderr(slave);
        let mut terminal = Self {
            master: master.into(),
            unread: String::new(),
            display: vt100::Parser::new(24.try_into().unwrap(), 80.try_into().unwrap(), 0),
            _shell: Running::with_streams(&mut shell),
        };
        terminal.expect("ready> ");
        terminal
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Types a line at the shell, and passes over its echo.
    pub fn enter(&mut self, line: &str) {
        self.press(&format!("{line}\r"));
        self.expect(&format!("{line}\r\n"));
    }

    /// Returns what was shown before `text`.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        loop {
            if let Some((before, after)) = self.unread.clone().split_once(text) {
                self.unread = after.to_owned();
                return before.to_owned();
            }
            self.read(text);
        }
    }

    /// Returns what a person would see, once that has `text`.
    #[track_caller]
    pub fn await_screen(&mut self, text: &str) -> String {
        while !self.display.screen().contents().contains(text) {
            self.read(text);
        }
        self.display.screen().contents()
    }

    #[track_caller]
    fn read(&mut self, wanted: &str) {
        let mut ready = [PollFd::new(self.master.as_fd(), PollFlags::POLLIN)];
        let arrived = poll(&mut ready, PollTimeout::try_from(PATIENCE).unwrap()).unwrap();
        assert!(
            arrived > 0,
            "expected {wanted:?} on\n{}\nafter {:?}",
            self.display.screen().contents(),
            self.unread
        );
        let mut chunk = [0; 4096];
        let length = self.master.read(&mut chunk).unwrap();
        self.display.process(&chunk[..length]);
        self.unread.push_str(&String::from_utf8_lossy(&chunk[..length]));
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        let [model, _slave] = open(rows, columns);
        box_sandbox::copy_window_size(model.as_fd(), self.master.as_fd()).unwrap();
    }

    pub fn settings(&self) -> Termios {
        tcgetattr(&self.master).unwrap()
    }
}
