//! `box` inside a sandbox, where it can only ask the supervisor for what the tables offer.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use box_core::config::search;
use box_core::paths::BOX_MOUNT;
use box_core::workbench::{Explanation, Question};
use box_sandbox::{Channel, init};
use nix::errno::Errno;

use super::attend::{Ending, attend};
use crate::error::{During, Error};
use crate::protocol::Job;
use crate::supervisor::OPENER;

fn own(name: &str) -> PathBuf {
    Path::new(BOX_MOUNT).join(name)
}

pub fn is_inside() -> bool {
    own(init::SOCKET).exists()
}

/// The table's program that this process was run as or in place of, if it was.
pub fn alias(invoked: &Path) -> Option<PathBuf> {
    let image = is_inside().then(std::env::current_exe)?.ok()?;
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let name = invoked.file_name()?;
    if name == init::BINARY {
        None
    } else if own(init::ALIASES).join(name).exists() {
        Some(name.into())
    } else {
        (image != own(init::BINARY) && identity(&image) == identity(&own(init::BINARY))).then_some(image)
    }
}

fn connect() -> Result<Channel, Error> {
    UnixStream::connect(own(init::SOCKET))
        .map(Channel::new)
        .during("only the agent's sandbox can ask the box")
}

pub fn why(question: Question) -> Result<Vec<Explanation>, Error> {
    let channel = connect()?;
    let _ = channel.send(&super::start(Job::Why(question), true), &[]);
    super::answer(&channel)?.ok_or(Error::RunEnded)
}

fn ask(job: Job) -> Result<Ending, Error> {
    let (channel, start) = (connect()?, super::start(job, true));
    // A refusal may arrive, and the connection close, before this is sent.
    let _ = super::send_with_streams(&channel, &start);
    attend(&channel, &start, None)
}

pub fn run(job: Job) -> Result<u8, Error> {
    match ask(job)? {
        Ending::Exited(status) => Ok(status),
        Ending::NotATable | Ending::Disconnected => Err(Error::RunEnded),
    }
}

/// An alias such as `node` shadows a program with other uses, which then runs as usual.
pub fn run_alias(name: &Path, args: Vec<OsString>) -> Result<u8, Error> {
    if name == Path::new(OPENER) {
        let (channel, url) = (connect()?, args.last().ok_or(Error::NotAPage)?.to_string_lossy().into());
        let _ = channel.send(&super::start(Job::Open(url), true), &[]);
        return super::answer(&channel)?.map(|()| 0).ok_or(Error::RunEnded);
    }
    let cwd = std::env::current_dir().unwrap_or_default().into();
    match ask(Job::Alias { program: name.into(), args: args.clone(), cwd })? {
        Ending::Exited(status) => Ok(status),
        Ending::Disconnected => Err(Error::RunEnded),
        Ending::NotATable => {
            let path = std::env::var_os("PATH").unwrap_or_default();
            let is_alias =
                |program: &PathBuf| program.canonicalize().is_ok_and(|real| real.starts_with(BOX_MOUNT));
            let errno = match search(name.as_ref(), &path).find(|program| !is_alias(program)) {
                Some(program) => {
                    Errno::try_from(Command::new(program).args(args).exec()).unwrap_or(Errno::EIO)
                }
                None => Errno::ENOENT,
            };
            Err(Error::NotStarted { program: name.display().to_string(), errno })
        }
    }
}
