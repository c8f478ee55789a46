//! The `box` binary. By the name that it is run under, it is also a sandbox's init, or an alias.
#![forbid(unsafe_code)]

mod approve;
mod arguments;
mod box_dir;
mod client;
mod doctor;
mod error;
mod init;
mod inquiry;
mod invocation;
mod log;
mod manual;
mod mcp;
mod output;
mod policy;
mod protocol;
mod supervisor;
mod trust;
mod undo;
mod workflow;

use std::path::PathBuf;
use std::process::ExitCode;

use box_core::config::{AdHoc, Caller, FILE_NAME};
use box_core::workbench::Question;
use clap::Parser;

use self::arguments::{Arguments, Command, HistoryCommand, McpCommand, PolicyCommand, RunFlags, WrapOptions};
use self::error::{BOX_FAILED, During, Error};
use self::invocation::Invocation;
use self::protocol::Job;

fn main() -> ExitCode {
    let mut words = std::env::args_os();
    let name = PathBuf::from(words.next().unwrap_or_default());
    if name.as_os_str() == box_sandbox::init::NAME {
        box_sandbox::init::main();
    }
    if let Err(errno) = box_sandbox::first::step_aside() {
        error::say(format_args!("error: cannot stand in as process 1: {errno}"));
        return BOX_FAILED.into();
    }
    let result = match client::inside::alias(&name) {
        Some(alias) => client::inside::run_alias(&alias, words.collect()),
        None => match Arguments::try_parse() {
            Ok(arguments) => execute(arguments),
            Err(usage) => {
                let _ = usage.print();
                Ok(if usage.use_stderr() { BOX_FAILED } else { 0 })
            }
        },
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        error::say(format_args!("error: {error}"));
        error.status()
    }))
}

fn execute(Arguments { config, name, command }: Arguments) -> Result<u8, Error> {
    if client::inside::is_inside() {
        return match command {
            Command::Mcp(McpCommand::Wrap(WrapOptions { server: Some(name), .. })) => {
                client::inside::run(Job::Server(name))
            }
            Command::Why { target, format } => {
                let question = Question::about(target.as_deref(), &Caller::current()?, true)?;
                inquiry::tell_why(&client::inside::why(question)?, format.json)
            }
            _ => Err(Error::Inside),
        };
    }
    let this = Invocation { caller: Caller::current()?, named: config, name };
    let cwd = &this.caller.cwd;
    match command {
        Command::Run { flags, args } => this.run(Job::Agent(args), flags, None),
        Command::Exec { flags, command } => this.run(Job::Command(command), flags, None),
        Command::Mcp(McpCommand::Wrap(WrapOptions { server, grants, env, timeout, command })) => {
            let flags = RunFlags { grants, ..RunFlags::default() };
            match server {
                Some(name) => this.run(Job::Server(name), flags, None),
                None => this.run(Job::AdHocServer, flags, Some(AdHoc { command, env, timeout })),
            }
        }
        Command::Mcp(McpCommand::Accept { server, yes }) => {
            mcp::accept(&this.box_dir()?, &server, yes).map(|()| 0)
        }
        Command::Mcp(McpCommand::Import { file, write }) => with_policy_stack(|| {
            mcp::import(
                &cwd.join(file),
                &cwd.join(this.file().unwrap_or(FILE_NAME.into())),
                write,
                &this.caller,
            )
            .map(|()| 0)
        }),
        Command::Policy(PolicyCommand::GenerateSchema { output_dir }) => {
            this.run(Job::Schema(cwd.join(output_dir)), RunFlags::default(), None)
        }
        Command::Policy(PolicyCommand::Check { policy, format }) => {
            with_policy_stack(|| this.as_written().check(policy.as_deref(), format.json))
        }
        Command::Policy(PolicyCommand::Show(format)) => with_policy_stack(|| this.show(format.json)),
        Command::Policy(PolicyCommand::Eval { action, fields, format }) => {
            with_policy_stack(|| this.eval(&action, &fields, format.json))
        }
        Command::Policy(PolicyCommand::Test { files, format }) => {
            with_policy_stack(|| this.as_written().test(&files, format.json))
        }
        Command::Policy(PolicyCommand::Replay { run, policy, format }) => {
            with_policy_stack(|| this.replay(run.as_deref(), policy.as_deref(), format.json))
        }
        Command::Policy(PolicyCommand::Learn { run }) => this.learn(run.as_deref()),
        Command::Why { target, format } => with_policy_stack(|| this.why(target.as_deref(), format.json)),
        Command::Approve(options) => this.approve(&options),
        Command::Workflow(command) => this.workflow(command),
        Command::Watch => this.watch(),
        Command::Init { harness } => with_policy_stack(|| this.init(harness.as_deref())),
        Command::Diff(options) => this.diff(&options),
        Command::Undo { selection, force, yes } => this.undo(&selection, force, yes),
        Command::Report { output, run } => this.report(output, run),
        Command::Logout { harness } => this.logout(&harness),
        Command::Completions { shell } => manual::completions(shell).map(|()| 0),
        Command::Man => manual::page().map(|()| 0),
        Command::Doctor { apparmor: true, .. } => doctor::profile().map(|()| 0),
        Command::Doctor { format, .. } => doctor::examine(format.json),
        Command::Status(format) => this.status(format.json),
        Command::History(HistoryCommand::Reset { yes }) => this.reset(yes),
        Command::Trust { yes } => trust::grant(&this.sources()?, &this.caller, yes).map(|()| 0),
        Command::Log(options) if options.verify => log::verify(&this.box_dir()?.records(), &options),
        Command::Log(options) => log::print(&this.box_dir()?.records(), &options).map(|()| 0),
    }
}

/// A run stays on the main thread, since it forks.
fn with_policy_stack(work: impl FnOnce() -> Result<u8, Error> + Send) -> Result<u8, Error> {
    std::thread::scope(|scope| {
        let thread = box_core::policy::thread().spawn_scoped(scope, work).during("cannot start a thread")?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
