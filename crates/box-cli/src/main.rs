//! The `box` binary. By the name that it is run under, it is also a sandbox's init, or an alias.
#![forbid(unsafe_code)]

mod arguments;
mod box_dir;
mod client;
mod error;
mod log;
mod mcp;
mod protocol;
mod supervisor;
mod trust;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use box_core::config::{AdHoc, Caller, Config, FILE_NAME, Overrides, Sources};
use clap::Parser;

use self::arguments::{Arguments, Command, McpCommand, PolicyCommand, RunFlags, WrapOptions};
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
            Command::Mcp(McpCommand::Wrap(WrapOptions { server: Some(name), .. })) => {
                client::inside::run(Job::Server(name))
            }
            _ => Err(Error::Inside),
        };
    }
    let caller = Caller::current()?;
    let found = caller.cwd.join(FILE_NAME);
    if let Command::Mcp(McpCommand::Import { file, write }) = &command {
        let target = config.as_ref().map_or(found, |path| caller.cwd.join(path));
        return mcp::import(&caller.cwd.join(file), &target, *write, &caller).map(|()| 0);
    }
    let sources = match config.as_deref().or(found.symlink_metadata().is_ok().then_some(Path::new(FILE_NAME)))
    {
        Some(path) => Sources::read(path, &caller)?,
        None => Sources::default(),
    };
    let run = |job: Job, RunFlags { grants, publish }: RunFlags, server: Option<AdHoc>| {
        if config.is_none() {
            trust::require(&sources, &caller)?;
        }
        let (read, write, allow_hosts) = (grants.read, grants.write, grants.allow_host);
        let overrides = Overrides { name: name.clone(), read, write, allow_hosts, publish, server };
        let loaded = Config::load(&sources, &caller, &overrides)?;
        loaded.notices.iter().filter(|_| !grants.quiet).for_each(|text| error::notice(text));
        let box_dir = BoxDir::create(loaded.box_dir)?;
        client::run(&box_dir, sources.clone(), caller.clone(), overrides, client::start(job, grants.quiet))
    };
    let box_dir =
        || sources.box_dir(&caller, &Overrides { name: name.clone(), ..Default::default() }).map(BoxDir::at);
    match command {
        Command::Run { flags, args } => run(Job::Agent(args), flags, None),
        Command::Exec { flags, command } => run(Job::Command(command), flags, None),
        Command::Mcp(McpCommand::Wrap(WrapOptions { server, grants, env, timeout, command })) => {
            let flags = RunFlags { grants, publish: Vec::new() };
            match server {
                Some(name) => run(Job::Server(name), flags, None),
                None => run(Job::AdHocServer, flags, Some(AdHoc { command, env, timeout })),
            }
        }
        Command::Mcp(McpCommand::Accept { server, yes }) => {
            mcp::accept(&box_dir()?, &server, yes).map(|()| 0)
        }
        Command::Mcp(McpCommand::Import { .. }) => {
            unreachable!("it needs no configuration, and has been run")
        }
        Command::Policy(PolicyCommand::GenerateSchema { output_dir }) => {
            run(Job::Schema(caller.cwd.join(output_dir)), RunFlags::default(), None)
        }
        Command::Trust { yes } => trust::grant(&sources, &caller, yes).map(|()| 0),
        Command::Log(options) => log::print(&box_dir()?.records(), &options).map(|()| 0),
    }
}
