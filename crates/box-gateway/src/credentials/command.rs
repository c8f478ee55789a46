//! Runs a command of the user's, such as one that prints a secret, outside every sandbox.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::secret::{SecretError, Surroundings};

const PATIENCE: Duration = Duration::from_secs(60);
const MAX_OUTPUT: u64 = 64 << 10;

/// Runs commands as those that print a secret are run.
pub(crate) struct Runner(pub(super) Arc<Surroundings>);

impl Runner {
    /// The command gets `input`, and none of the `hidden` variables.
    pub fn run(
        &self,
        words: &[String],
        input: &[u8],
        hidden: &[String],
        patience: Duration,
    ) -> Result<Vec<u8>, SecretError> {
        exchange(words, &self.0, input, hidden, patience)
    }
}

pub(super) fn run(words: &[String], surroundings: &Surroundings) -> Result<Vec<u8>, SecretError> {
    exchange(words, surroundings, b"", &[], PATIENCE)
}

/// Its standard error is dropped, since that could hold the secret.
fn exchange(
    words: &[String],
    surroundings: &Surroundings,
    input: &[u8],
    hidden: &[String],
    patience: Duration,
) -> Result<Vec<u8>, SecretError> {
    let failed = |cause: &dyn std::fmt::Display| SecretError::Failed(cause.to_string());
    let command = surroundings.untrusted.command(words, &surroundings.caller);
    let mut command = command.map_err(|error| SecretError::Command(error.into()))?;
    hidden.iter().for_each(|name| _ = command.env_remove(name));
    // A file, so that nothing waits for a command that does not read.
    let stdin =
        memfd_create("input", MFdFlags::MFD_CLOEXEC).map(File::from).map_err(|error| failed(&error))?;
    stdin.write_all_at(input, 0).map_err(|error| failed(&error))?;
    command.process_group(0).stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().map_err(|error| failed(&error))?;
    let (group, stdout) = (Pid::from_raw(child.id() as i32), child.stdout.take().expect("it was piped"));
    let (finished, result) = mpsc::channel();
    let collect = move || {
        let mut output = Vec::new();
        let read = stdout.take(MAX_OUTPUT + 1).read_to_end(&mut output);
        let _ = finished.send(read.and(child.wait()).map(|status| (status, output)));
    };
    let started = std::thread::Builder::new().spawn(collect);
    match started.and_then(|_| result.recv_timeout(patience).map_err(|_| std::io::ErrorKind::TimedOut)?) {
        Ok((_, output)) if output.len() as u64 > MAX_OUTPUT => Err(failed(&"it printed more than 64 KiB")),
        Ok((status, output)) if status.success() => Ok(output),
        Ok((status, _)) => Err(failed(&status)),
        Err(error) => {
            let _ = killpg(group, Signal::SIGKILL);
            Err(failed(&error))
        }
    }
}
