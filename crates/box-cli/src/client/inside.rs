//! `box` inside a sandbox, where it can only ask the supervisor for what the tables offer.

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use box_core::config::search;
use box_core::paths::BOX_MOUNT;
use box_core::workbench::{Explanation, Question};
use box_sandbox::{Channel, init};
use nix::errno::Errno;

use super::attend::{Ending, attend};
use crate::error::{During, Error};
use crate::protocol::Job;
use crate::supervisor::OPENER;

/// Where the sandbox's own files are, if this is in one. In Landlock mode only an open finds them by their usual path.
static OWN: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let annexed = || {
        let file = std::fs::File::open(Path::new(BOX_MOUNT).join(init::CA_CERTIFICATE)).ok()?;
        Some(std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?.parent()?.to_owned())
    };
    let has_socket = |directory: &PathBuf| directory.join(init::SOCKET).exists();
    Some(BOX_MOUNT.into()).filter(has_socket).or_else(|| annexed().filter(has_socket))
});

fn own(name: &str) -> PathBuf {
    OWN.as_deref().unwrap_or(Path::new(BOX_MOUNT)).join(name)
}

fn is_binary(path: &Path) -> bool {
    path.canonicalize().is_ok_and(|real| own(init::BINARY).canonicalize().is_ok_and(|own| own == real))
}

pub fn is_inside() -> bool {
    OWN.is_some()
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
        (!is_binary(&image) && identity(&image) == identity(&own(init::BINARY))).then_some(image)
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
            let errno = match search(name.as_ref(), &path).find(|program| !is_binary(program)) {
                Some(program) => {
                    Errno::try_from(Command::new(program).args(args).exec()).unwrap_or(Errno::EIO)
                }
                None => Errno::ENOENT,
            };
            Err(Error::NotStarted { program: name.display().to_string(), errno })
        }
    }
}
