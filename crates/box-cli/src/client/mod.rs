//! The client's side of a run: it lends its streams, passes signals on and returns the status.

mod aside;
mod attend;
pub mod inside;
mod terminal;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use box_sandbox::Channel;
use box_sandbox::process::Inheritance;
use serde::de::DeserializeOwned;

use self::attend::{Ending, attend};
pub use self::terminal::{is_attended, window_size};
use crate::box_dir::{BoxDir, RunDir};
use crate::error::{During, Error};
use crate::protocol::{Errand, Event, Job, Opening, Start, VERSION};
use crate::supervisor;

/// How long a supervisor that is leaving, or arriving, is waited for.
const HANDOVER: Duration = Duration::from_secs(10);

pub fn run(box_dir: &BoxDir, opening: Opening, start: Start) -> Result<u8, Error> {
    let errand = Errand::Run(opening.into(), start.clone().into());
    let channel = engage(box_dir, |channel| send_with_streams(channel, &errand), drop)?;
    match attend(&channel, &start, Some(box_dir))? {
        Ending::Exited(status) => Ok(status),
        Ending::NotATable | Ending::Disconnected => Err(Error::SupervisorGone(box_dir.supervisor_log())),
    }
}

/// Has the box's supervisor accept the errand that `send` sends, and starts one if need be.
pub fn engage(
    box_dir: &BoxDir,
    send: impl Fn(&Channel) -> io::Result<()>,
    mut on_notice: impl FnMut(String),
) -> Result<Channel, Error> {
    let deadline = Instant::now() + HANDOVER;
    while Instant::now() < deadline {
        let Some((channel, ours)) = reach_supervisor(box_dir)? else {
            std::thread::sleep(Duration::from_micros(100));
            continue;
        };
        // A supervisor that refuses us, or is leaving, may close before all of this is sent.
        let _ = channel.send(&VERSION, &[]).and_then(|()| send(&channel));
        while let Ok(Some((event, _))) = channel.receive() {
            match event {
                Event::Accepted => return Ok(channel),
                Event::Notice(text) => on_notice(text),
                Event::Failed { message, status } => return Err(Error::Relayed { message, status }),
                _ => break,
            }
        }
        if ours {
            break;
        }
    }
    Err(Error::SupervisorGone(box_dir.supervisor_log()))
}

pub enum Consulted<T> {
    Answer(T),
    /// There is no supervisor, and none can start while this is held. A box that has never run has no lock.
    Idle(Option<RunDir>),
}

/// Asks the box's supervisor, without starting one.
pub fn consult<T: DeserializeOwned>(
    box_dir: &BoxDir,
    errand: impl Fn() -> Result<Errand, Error>,
) -> Result<Consulted<T>, Error> {
    let deadline = Instant::now() + HANDOVER;
    while Instant::now() < deadline {
        let run_dir = match box_dir.exists().then(|| box_dir.open_run()).transpose()? {
            Some(run_dir) if run_dir.0.try_lock().is_err() => run_dir,
            idle => return Ok(Consulted::Idle(idle)),
        };
        let errand = errand()?;
        if let Ok(channel) = UnixStream::connect(run_dir.socket()).map(Channel::new) {
            let _ = channel.send(&VERSION, &[]).and_then(|()| channel.send(&errand, &[]));
            if let Some(answer) = answer(&channel)? {
                return Ok(Consulted::Answer(answer));
            }
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Err(Error::SupervisorGone(box_dir.supervisor_log()))
}

/// `None` if the supervisor has left.
fn answer<T: DeserializeOwned>(channel: &Channel) -> Result<Option<T>, Error> {
    match channel.receive() {
        Ok(Some((Event::Answer(answer), _))) => {
            serde_json::from_value(answer).map(Some).during("cannot read the answer")
        }
        Ok(Some((Event::Failed { message, status }, _))) => Err(Error::Relayed { message, status }),
        _ => Ok(None),
    }
}

pub fn start(job: Job, quiet: bool) -> Start {
    let has_terminal = !matches!(job, Job::Server(_) | Job::AdHocServer | Job::Schema(_));
    let (foreground, attended) =
        (has_terminal && terminal::is_interactive(), has_terminal && terminal::is_attended());
    Start { job, inheritance: Inheritance::current(), foreground, attended, quiet }
}

fn send_with_streams(channel: &Channel, message: &impl serde::Serialize) -> io::Result<()> {
    channel.send(message, &[io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()])
}

/// Connects to the box's supervisor, or starts one (true). `None` while another is leaving or arriving.
fn reach_supervisor(box_dir: &BoxDir) -> Result<Option<(Channel, bool)>, Error> {
    let run_dir = box_dir.open_run()?;
    let socket = run_dir.socket();
    if run_dir.0.try_lock().is_err() {
        return Ok(UnixStream::connect(socket).ok().map(|stream| (Channel::new(stream), false)));
    }
    // A socket left here is that of a supervisor that was killed.
    let _ = std::fs::remove_file(&socket);
    let listener = UnixListener::bind(&socket).during("cannot create the supervisor's socket")?;
    // Queued before the supervisor exists, so that it never finds itself with no client.
    let stream = UnixStream::connect(&socket).during("cannot reach the supervisor")?;
    supervisor::spawn(box_dir.clone(), run_dir, listener)?;
    Ok(Some((Channel::new(stream), true)))
}
