//! `[mcp.*]`, and the server that `box mcp wrap -- CMD` names without a table.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::package::Package;
use super::{Caller, Config, Loader, MAX_TABLE_NAME, Process, Programs, Route, Source, raw};
use crate::LoadError;
use crate::host::{Host, HostPattern};
use crate::launch::is_general_purpose;
use crate::mcp::namespace_of;
use crate::paths::{expand, too_broad, within};
use crate::source::Mistake;
use crate::text::sha256_hex;

/// For a call, during which the server says nothing.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// A stdio server.
#[derive(Clone, Debug)]
pub struct Server {
    pub process: Process,
    pub timeout: Duration,
    /// What it is given the real value of, by variable.
    pub secrets: Vec<(String, Source, String)>,
    /// What must be fetched before it can start.
    pub package: Option<Package>,
    /// Whether the command line named it, which counts as a permit for its calls.
    pub ad_hoc: bool,
    /// The name that its tools are pinned under.
    pub pins: String,
    /// Why it cannot start, which is no reason to stop the others.
    pub fault: Option<LoadError>,
}

/// A Streamable HTTP server.
#[derive(Clone, Debug)]
pub struct Remote {
    pub name: String,
    hosts: Vec<HostPattern>,
    /// Its first destination, as written.
    pub address: String,
    pub timeout: Duration,
}

impl Remote {
    /// By host alone, since a server may answer at more spellings of its path than are known here.
    pub fn serves(&self, host: &Host, port: u16) -> bool {
        self.hosts.iter().any(|own| own.matches_web(host, port))
    }

    pub(crate) fn is_at(&self, other: &Self) -> bool {
        (&self.name, &self.hosts) == (&other.name, &other.hosts)
    }

    pub(super) fn overlaps(&self, pattern: &HostPattern) -> bool {
        self.hosts.iter().any(|own| own.overlaps_any_port(pattern))
    }
}

/// A server with no table.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct AdHoc {
    pub command: Vec<String>,
    /// Variables to inherit.
    pub env: Vec<String>,
    pub timeout: Option<Duration>,
}

pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let whole_days = |span: jiff::Span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok();
    let duration = text.parse().ok().and_then(whole_days).and_then(|own| own.try_into().ok());
    duration.filter(|own: &Duration| own.as_secs() < 1 << 30).ok_or("write it like \"90s\" or \"10m\"")
}

/// The file that an interpreter is told to run.
pub fn script_of(command: &[String], cwd: &Path) -> Option<PathBuf> {
    let program = Path::new(command.first()?).file_name()?.to_str()?;
    let first = command[1..].iter().find(|word| !word.starts_with('-'))?;
    let interprets = is_general_purpose(program.trim_end_matches(|c: char| c == '.' || c.is_ascii_digit()));
    Some(cwd.join(first)).filter(|script| interprets && script.is_file())
}

#[derive(Default)]
pub(super) struct Servers {
    pub local: BTreeMap<String, Server>,
    pub remote: Vec<Remote>,
    /// The secrets of the remote ones.
    pub egress: Vec<(raw::Text, raw::Egress)>,
}

impl Loader<'_> {
    pub(super) fn duration(&self, text: &raw::Text) -> Result<Duration, LoadError> {
        parse_duration(text.get_ref()).map_err(|fix| self.at(text, Mistake::new("it is not a duration", fix)))
    }

    pub(super) fn servers(
        &self,
        tables: &raw::Table<raw::Process>,
        state: &[PathBuf],
    ) -> Result<Servers, LoadError> {
        let (mut servers, mut namespaces) = (Servers::default(), vec!["Box".to_owned()]);
        for (key, table) in tables {
            let name = self.name(key, MAX_TABLE_NAME)?;
            let cause =
                "a policy could not tell its tools from another table's, or from the box's own actions";
            self.require(key, !namespaces.contains(&namespace_of(&name)), cause, "rename it")?;
            namespaces.push(namespace_of(&name));
            let timeout = table.timeout.as_ref().map_or(Ok(DEFAULT_TIMEOUT), |text| self.duration(text))?;
            if self.choice(&table.kind, &["stdio", "http"], &[])? == "http" {
                let remote = self.remote(key, table, timeout, &servers.remote)?;
                servers.remote.push(remote);
                let egress = |secret| raw::Egress {
                    destinations: table.destinations.clone(),
                    protocol: None,
                    secret,
                    used_by: None,
                };
                servers.egress.extend(table.secret.clone().map(|secret| (key.clone(), egress(secret))));
                continue;
            }
            let fix = "set `type = \"http\"`, or give a stdio server `network.allow` and `secrets`";
            self.require(
                key,
                table.destinations.is_empty() && table.secret.is_none(),
                "`destinations` and `secret` are for HTTP servers",
                fix,
            )?;
            self.require(key, !table.command.is_empty(), "it has no command", "add `command`")?;
            let named = [
                &table.filesystem.read,
                &table.filesystem.write,
                &table.filesystem.read_file,
                &table.filesystem.write_file,
            ];
            let is_gone = |text: &raw::Text| !self.path(text.get_ref()).exists();
            let (process, fault) = match self.process(table, state) {
                Err(fault) if named.into_iter().flatten().chain(&table.workspace).any(is_gone) => {
                    let command = table.command.iter().map(|word| word.get_ref().clone()).collect();
                    (Process { command, ..Process::default() }, Some(fault))
                }
                process => (Process { programs: Programs::Any, ..process? }, None),
            };
            let secret = |(variable, reference): (&raw::Text, &raw::Text)| {
                let source = self.secret_source(reference)?;
                self.require(
                    reference,
                    !matches!(source, Source::Aws { .. }),
                    "AWS keys are not one value",
                    "use an `[egress]` route",
                )?;
                Ok((self.variable(variable)?, source, self.file.place(reference.span().start)))
            };
            let secrets = table.secrets.iter().map(secret).collect::<Result<_, LoadError>>()?;
            let package =
                Package::of(&process.command).map_err(|mistake| self.at(&table.command[0], mistake))?;
            servers.local.insert(
                name.clone(),
                Server { process, timeout, secrets, package, ad_hoc: false, pins: name, fault },
            );
        }
        Ok(servers)
    }

    fn remote(
        &self,
        key: &raw::Text,
        table: &raw::Process,
        timeout: Duration,
        others: &[Remote],
    ) -> Result<Remote, LoadError> {
        self.require(key, !table.destinations.is_empty(), "it has no destinations", "list its host")?;
        let fix = "keep only `destinations`, `secret` and `timeout`";
        self.require(key, !table.describes_process(), "an HTTP server has no process here", fix)?;
        let mut hosts = Vec::new();
        for text in &table.destinations {
            let host = Route::host_of(text.get_ref()).map_err(|mistake| self.at(text, mistake))?;
            let shared = others.iter().flat_map(|other| &other.hosts).any(|other| other.overlaps(&host));
            self.require(
                text,
                !shared,
                "another server has this host, and servers are told apart by host",
                "merge the two",
            )?;
            hosts.push(host);
        }
        Ok(Remote {
            name: key.get_ref().clone(),
            hosts,
            address: table.destinations[0].get_ref().clone(),
            timeout,
        })
    }
}

impl Config {
    /// Adds the server, under a name that is taken from its package, script or program.
    pub(super) fn add_ad_hoc(
        &mut self,
        wanted: &AdHoc,
        mut process: Process,
        caller: &Caller,
    ) -> Result<(), LoadError> {
        let package =
            Package::of(&wanted.command).map_err(|mistake| mistake.about("the server's command"))?;
        let script = script_of(&wanted.command, &caller.cwd).filter(|_| package.is_none());
        let module = wanted.command.get(2).filter(|_| wanted.command[1] == "-m").or(wanted.command.first());
        let file = script.as_deref().unwrap_or(Path::new(module.map_or("", String::as_str)));
        let stem = package
            .as_ref()
            .map_or(file.file_stem().unwrap_or_default().to_string_lossy(), |own| own.name().into());
        let stem = stem.replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "-");
        let name = stem[..stem.len().min(MAX_TABLE_NAME)].to_owned();
        if self.server_names().chain(["Box", ""]).any(|other| namespace_of(other) == namespace_of(&name)) {
            let cause = format!("a policy would know it as `{name}`, and that name is taken");
            return Err(LoadError::about(
                "the server's command",
                cause,
                "wrap the table of that name, or give this one a table of its own",
            ));
        }
        if let Some(script) = &script {
            // An installed package needs those beside it, and none of them is the user's own.
            let installed = script.ancestors().filter(|place| place.ends_with("node_modules")).last();
            process.grants.push(self.new_grant(
                "the server's script",
                installed.unwrap_or(script),
                super::Right::Read,
            )?);
        }
        let identity = format!("{:?}{script:?}", wanted.command);
        let digest = |text: &str| sha256_hex(text.as_bytes())[..12].to_owned();
        let lineage =
            package.as_ref().map(Package::lineage).or(script.map(|script| script.display().to_string()));
        let pins = format!("{name}@{}", digest(lineage.as_ref().unwrap_or(&identity)));
        process.instance = Some(digest(&identity));
        (process.command, process.env_pass, process.programs) =
            (wanted.command.clone(), wanted.env.clone(), Programs::Any);
        let timeout = wanted.timeout.unwrap_or(DEFAULT_TIMEOUT);
        self.mcp.insert(
            name,
            Server { process, timeout, secrets: Vec::new(), package, ad_hoc: true, pins, fault: None },
        );
        Ok(())
    }

    /// A server that is told to work in a directory which its own scratch space covers would seem to
    /// succeed, and its work would be lost.
    pub fn check_arguments(&self, server: &Process) -> Result<(), LoadError> {
        let directories = server.command.iter().skip(1).filter(|word| word.starts_with(['/', '~']));
        let mut directories =
            directories.filter_map(|word| expand(word, &self.workspace, &self.home.real).canonicalize().ok());
        let is_covered = |path: &PathBuf| {
            path.is_dir()
                && (within(path, &self.home.real) || within(path, "/tmp"))
                && !server.grants.iter().any(|grant| {
                    within(path, &grant.path.real)
                        || (within(&grant.path.real, path) && grant.path.real.is_dir())
                })
        };
        directories.find(is_covered).map_or(Ok(()), |path| {
            let fix = match too_broad(&path, &self.home.real) {
                true => "name the directories inside it that are needed, and grant those",
                false => "grant it with --read or --write, or in the table's `filesystem`",
            };
            Err(LoadError::about(
                path.display(),
                "the server is told to use this directory, but has no grant for it",
                fix,
            ))
        })
    }

    pub fn server_names(&self) -> impl Iterator<Item = &str> {
        self.mcp.keys().chain(self.remotes.iter().map(|remote| &remote.name)).map(String::as_str)
    }
}
