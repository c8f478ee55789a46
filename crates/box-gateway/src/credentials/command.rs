//! Runs the command that prints a secret, outside every sandbox.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::secret::{SecretError, Surroundings};

const PATIENCE: Duration = Duration::from_secs(60);
const MAX_OUTPUT: u64 = 64 << 10;

/// Its standard error is dropped, since that could hold the secret.
pub(super) fn run(words: &[String], surroundings: &Surroundings) -> Result<Vec<u8>, SecretError> {
    let failed = |cause: &dyn std::fmt::Display| SecretError::Failed(cause.to_string());
    let command = surroundings.untrusted.command(words, &surroundings.caller);
    let mut command = command.map_err(|error| SecretError::Command(error.into()))?;
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().map_err(|error| failed(&error))?;
    let (group, stdout) = (Pid::from_raw(child.id() as i32), child.stdout.take().expect("it was piped"));
    let (finished, result) = mpsc::channel();
    let collect = move || {
        let mut output = Vec::new();
        let read = stdout.take(MAX_OUTPUT + 1).read_to_end(&mut output);
        let _ = finished.send(read.and(child.wait()).map(|status| (status, output)));
    };
    let started = std::thread::Builder::new().spawn(collect);
    match started.and_then(|_| result.recv_timeout(PATIENCE).map_err(|_| std::io::ErrorKind::TimedOut)?) {
        Ok((_, output)) if output.len() as u64 > MAX_OUTPUT => Err(failed(&"it printed more than 64 KiB")),
        Ok((status, output)) if status.success() => Ok(output),
        Ok((status, _)) => Err(failed(&status)),
        Err(error) => {
            let _ = killpg(group, Signal::SIGKILL);
            Err(failed(&error))
        }
    }
}
