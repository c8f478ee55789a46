//! Which `[tool.*]` or `[mcp.*]` table a request stands for.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use box_core::config::{Config, Process, Role};
use box_core::launch::{is_general_purpose, is_shell};

use super::workload::Task;
use crate::error::Error;
use crate::protocol::Job;

fn alias_of(table: &Process) -> Option<&str> {
    Path::new(table.command.first()?).file_name()?.to_str().filter(|name| *name != "box")
}

/// The names under which the agent finds the tables' programs on its PATH.
pub(super) fn aliases(config: &Config) -> Vec<String> {
    let mut aliases: Vec<_> = config
        .tools
        .values()
        .chain(config.mcp.values().map(|server| &server.process))
        .filter_map(alias_of)
        .chain(config.has_browser().then_some(super::OPENER))
        .map(String::from)
        .collect();
    aliases.sort();
    aliases.dedup();
    aliases
}

/// `None` for an alias that shadows a program with other uses, when this is one of those.
pub(super) fn task_for<'a>(config: &'a Config, job: &Job) -> Result<Option<Task<'a>>, Error> {
    let unknown = |name: String| Error::NoServer { name, known: config.mcp.keys().cloned().collect() };
    let tables = || config.mcp.iter().map(|(name, server)| (name, &server.process));
    let (program, args, cwd) = match job {
        Job::Server(name) if config.remotes.iter().any(|remote| remote.name == *name) => {
            return Err(Error::NotStdio(name.clone()));
        }
        Job::Server(name) => {
            let table = tables().find(|(own, _)| *own == name).ok_or_else(|| unknown(name.clone()))?;
            return Ok(Some(server(config, table)));
        }
        Job::AdHocServer => {
            let table = config.mcp.iter().find(|(_, server)| server.ad_hoc).ok_or(Error::Inside)?;
            return Ok(Some(server(config, (table.0, &table.1.process))));
        }
        Job::Alias { program, args, cwd } => (program, args, cwd),
        Job::Agent(_) | Job::Command(_) | Job::Step(_) | Job::Schema(_) | Job::Why(_) | Job::Open(_) => {
            return Err(Error::Inside);
        }
    };
    let named = |(_, table): &(&String, &Process)| {
        alias_of(table).is_some_and(|alias| program == Path::new(alias))
            || table.program.as_ref().is_some_and(|(_, own)| own.real == *program)
    };
    let fixed = |table: &Process| table.command.len() - 1;
    let leads =
        |table: &Process| table.command[1..].iter().map(OsStr::new).eq(args.iter().take(fixed(table)));
    let (servers, tools): (Vec<_>, Vec<_>) =
        (tables().filter(named).collect(), config.tools.iter().filter(named).collect());
    if let Some(table) = servers.iter().find(|(_, table)| leads(table) && fixed(table) == args.len()) {
        return Ok(Some(server(config, *table)));
    }
    if let Some(table) = tools.iter().filter(|(_, table)| leads(table)).max_by_key(|(_, table)| fixed(table))
    {
        return tool(config, *table, args, cwd.as_ref()).map(Some);
    }
    let name = program.to_string_lossy().into_owned();
    match servers[..] {
        _ if is_shell(program) => Ok(None),
        _ if !tools.is_empty() => Err(Error::NoTool(name)),
        _ if is_general_purpose(&name) => Ok(None),
        // The table's own arguments are used, whatever the agent passed.
        [table] => Ok(Some(server(config, table))),
        _ => Err(unknown(name)),
    }
}

pub(super) fn server<'a>(config: &Config, (name, process): (&String, &'a Process)) -> Task<'a> {
    Task {
        role: Role::Server(name.clone()),
        process,
        words: process.command.iter().map(Into::into).collect(),
        cwd: process.workspace.as_ref().unwrap_or(&config.workspace).clone(),
        aliases: Vec::new(),
        secrets: Vec::new(),
    }
}

/// It starts where its caller is, if that is in the workspace or in its own grants.
fn tool<'a>(
    config: &Config,
    (name, process): (&String, &'a Process),
    args: &[OsString],
    cwd: &Path,
) -> Result<Task<'a>, Error> {
    let real = cwd.canonicalize().is_ok_and(|real| real == cwd) && cwd.is_dir();
    let cwd = match &process.workspace {
        Some(own) => own,
        None if real && (cwd.starts_with(&config.workspace) || process.is_granted(cwd)) => cwd,
        // `cd /tmp/copy; git reset --hard` must not act on the project.
        None if process.can_change(&config.workspace) => return Err(Error::ToolElsewhere(name.clone())),
        None => &config.workspace,
    };
    let words = process.command.iter().take(1).map(Into::into).chain(args.iter().cloned()).collect();
    Ok(Task {
        role: Role::Tool(name.clone()),
        process,
        words,
        cwd: cwd.to_owned(),
        aliases: Vec::new(),
        secrets: Vec::new(),
    })
}
