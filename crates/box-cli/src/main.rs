//! The `box` binary. By the name that it is run under, it is also a sandbox's init, or an alias.
#![forbid(unsafe_code)]

mod arguments;
mod box_dir;
mod client;
mod error;
mod log;
mod protocol;
mod supervisor;
mod trust;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use box_core::config::{Caller, Config, FILE_NAME, Overrides, Sources};
use clap::Parser;

use self::arguments::{Arguments, Command, McpCommand};
use self::box_dir::BoxDir;
use self::error::{BOX_FAILED, Error};
use self::protocol::Job;

fn main() -> ExitCode {
    let mut words = std::env::args_os();
    let name = PathBuf::from(words.next().unwrap_or_default());
    if name.as_os_str() == box_sandbox::init::NAME {
        box_sandbox::init::main();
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
            Command::Mcp(McpCommand::Wrap { server }) => client::inside::run(Job::Server(server)),
            _ => Err(Error::Inside),
        };
    }
    let caller = Caller::current()?;
    let found = caller.cwd.join(FILE_NAME);
    let sources = match config.as_deref().or(found.symlink_metadata().is_ok().then_some(Path::new(FILE_NAME)))
    {
        Some(path) => Sources::read(path, &caller)?,
        None => Sources::default(),
    };
    let run = |job: Job, flags: arguments::RunFlags| {
        if config.is_none() {
            trust::require(&sources, &caller)?;
        }
        let overrides = Overrides {
            name: name.clone(),
            read: flags.read,
            write: flags.write,
            allow_hosts: flags.allow_host,
            publish: flags.publish,
        };
        let loaded = Config::load(&sources, &caller, &overrides)?;
        loaded.notices.iter().filter(|_| !flags.quiet).for_each(|text| error::notice(text));
        client::run(
            &BoxDir::create(loaded.box_dir)?,
            sources.clone(),
            caller.clone(),
            overrides,
            client::start(job, flags.quiet),
        )
    };
    match command {
        Command::Run { flags, args } => run(Job::Agent(args), flags),
        Command::Exec { flags, command } => run(Job::Command(command), flags),
        Command::Mcp(McpCommand::Wrap { server }) => run(Job::Server(server), Default::default()),
        Command::Trust { yes } => trust::grant(&sources, &caller, yes).map(|()| 0),
        Command::Log(options) => {
            let box_dir = sources.box_dir(&caller, &Overrides { name, ..Default::default() })?;
            log::print(&BoxDir::at(box_dir).records(), &options).map(|()| 0)
        }
    }
}
