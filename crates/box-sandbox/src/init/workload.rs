//! The workload's terminal, and its last steps before `execve`.

use std::convert::Infallible;
use std::ffi::CString;
use std::io::IsTerminal;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;
use nix::pty::{OpenptyResult, openpty};
use nix::sys::termios::tcgetattr;
use nix::unistd::{Pid, chdir, dup2_stderr, dup2_stdin, dup2_stdout, execve, getpid, setpgid, tcsetpgrp};

use super::walls;
use crate::error::During;
use crate::protocol::Plan;
use crate::{Channel, SetupError, sys};

/// Replaces each stream that is a terminal by one of the sandbox's own, set up in the same way.
///
/// The sandbox never holds the user's terminal, so it cannot type into it or read it later.
pub(super) fn replace_terminal(streams: &mut [OwnedFd; 3]) -> Result<Option<OpenptyResult>, SetupError> {
    let Some(outer) = streams.iter().find(|stream| stream.is_terminal()) else { return Ok(None) };
    let create = || {
        let settings = tcgetattr(outer)?;
        let terminal = openpty(None, Some(&settings))?;
        sys::terminal::copy_window_size(outer.as_fd(), terminal.master.as_fd())?;
        sys::terminal::control(terminal.slave.as_fd())?;
        Ok::<_, Errno>(terminal)
    };
    let terminal = create().during("creating a terminal")?;
    for stream in streams.iter_mut().filter(|stream| stream.is_terminal()) {
        *stream = terminal.slave.try_clone().during("creating a terminal")?;
    }
    Ok(Some(terminal))
}

/// Sends init a `Built` with the seccomp listener and then, only if `execve` fails, its errno.
pub(super) fn become_workload(
    plan: &Plan,
    streams: &[OwnedFd; 3],
    terminal: Option<&OwnedFd>,
    init: &Channel,
) -> ! {
    // A send stops in the filter, so the listener is sent by a thread that is outside it.
    let sent = std::thread::scope(|scope| {
        let (confined, result) = std::sync::mpsc::channel::<Result<OwnedFd, SetupError>>();
        let send = move || {
            let confined = result.recv().ok()?;
            let listener: Vec<_> = confined.iter().map(AsFd::as_fd).collect();
            init.send(&confined.as_ref().map(drop), &listener).ok()?;
            confined.ok().map(drop)
        };
        let sender = std::thread::Builder::new().spawn_scoped(scope, send).ok()?;
        confined.send(confine(plan, streams, terminal, init)).ok()?;
        sender.join().ok()?
    });
    if sent.is_some() {
        let Err(errno) = launch(plan);
        let _ = init.send(&(errno as i32), &[]);
    }
    sys::process::exit(125)
}

fn confine(
    plan: &Plan,
    streams: &[OwnedFd; 3],
    terminal: Option<&OwnedFd>,
    init: &Channel,
) -> Result<OwnedFd, SetupError> {
    setpgid(Pid::from_raw(0), Pid::from_raw(0)).during("starting a process group")?;
    if let Some(terminal) = terminal.filter(|_| plan.program.foreground) {
        tcsetpgrp(terminal, getpid()).during("taking the terminal")?;
    }
    dup2_stdin(&streams[0])
        .and_then(|()| dup2_stdout(&streams[1]))
        .and_then(|()| dup2_stderr(&streams[2]))
        .and_then(|()| sys::process::close_others(&[init.as_fd()]))
        .during("arranging the standard streams")?;
    chdir(plan.program.cwd.as_os_str()).during("entering the working directory")?;
    crate::mediator::clear_lineage(Pid::from_raw(0)).during("clearing the lineage mark")?;
    plan.program.inheritance.adopt().during("adopting the client's limits and signals")?;
    // The mediator must be able to read the arguments of the first launch.
    nix::sys::prctl::set_dumpable(true).during("making the workload readable")?;
    walls::raise(plan)
}

fn launch(plan: &Plan) -> nix::Result<Infallible> {
    let text = |bytes: &[u8]| CString::new(bytes).map_err(|_| Errno::EINVAL);
    let program = &plan.program;
    let path = text(program.path.as_bytes())?;
    let mut args: Vec<_> = program.args.iter().map(|arg| text(arg.as_bytes())).collect::<Result<_, _>>()?;
    let variable = |(name, value): &(String, std::ffi::OsString)| {
        text(&[name.as_bytes(), b"=", value.as_bytes()].concat())
    };
    let env: Vec<_> = program.env.iter().map(variable).collect::<Result<_, _>>()?;
    match execve(&path, &args, &env) {
        // As a shell would, run a script that has no `#!` line.
        Err(Errno::ENOEXEC) => {
            args.splice(..1, [c"sh".to_owned(), path]);
            execve(c"/bin/sh", &args, &env)
        }
        failed => failed,
    }
}
