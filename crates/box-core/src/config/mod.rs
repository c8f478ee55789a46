//! `box.toml`, checked and resolved against the command that uses it.

mod approvals;
mod caller;
mod confinement;
mod egress;
mod layers;
mod loader;
mod network;
mod overview;
mod package;
mod presets;
mod process;
mod raw;
mod secret;
mod server;
mod sources;
mod telemetry;
mod workflow;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::approvals::{Approvals, Reviewer, ReviewerKind};
pub use self::caller::{Caller, search};
pub use self::confinement::{Containment, Limits};
pub use self::egress::{Placement, Route};
use self::loader::Loader;
pub use self::package::{PACKAGE_DIRECTORY, Package};
pub(crate) use self::presets::GIT_CONFIG;
pub use self::process::{CA_VARIABLES, Process};
pub(crate) use self::process::{Grant, Programs, Right};
pub(crate) use self::raw::parse_toml;
pub use self::secret::{CommandError, Source, Untrusted};
pub use self::server::{AdHoc, Remote, Server, parse_duration, script_of};
pub use self::sources::Sources;
pub use self::telemetry::{Sink, Target};
pub use self::workflow::StepAgent;
use crate::harness::Harness;
use crate::host::{HostPattern, TELEMETRY_HOST};
use crate::network::{Mode, Network, Published};
use crate::paths::{Traced, expand, resolve_existing, within};
use crate::pattern::PathPattern;
use crate::policy::{Origin, Policy, Unmatched};
use crate::text::sha256_hex;
use crate::{LoadError, SourceFile};

pub const FILE_NAME: &str = "box.toml";
/// In a box's directory.
pub const PRIVATE: &str = "private";
const REGISTRIES: [&str; 3] = ["registry.npmjs.org", "pypi.org", "files.pythonhosted.org"];
const DEFAULT_LOG_SIZE: u64 = 512 << 20;
const DEFAULT_UNDO_SIZE: u64 = 2 << 30;
const MAX_NAME: usize = 32;
const MAX_TABLE_NAME: usize = 128;

/// What the command line adds for one run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Overrides {
    pub name: Option<String>,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    pub allow_hosts: Vec<String>,
    pub publish: Vec<Published>,
    pub presets: Vec<String>,
    /// The command's first word, which may imply a preset.
    pub program: Option<String>,
    /// A server with no table, which gets the grants and hosts in place of the agent.
    pub server: Option<AdHoc>,
    /// For a workflow's step: no sandbox of the run may change a file of the host's.
    pub read_only: bool,
}

#[derive(Debug)]
pub struct Config {
    pub box_dir: PathBuf,
    pub home: Traced,
    pub workspace: PathBuf,
    pub(crate) search_path: std::ffi::OsString,
    /// The way to it, which decides which box this is.
    pub(crate) workspace_trace: Traced,
    pub agent: Process,
    pub tools: BTreeMap<String, Process>,
    pub mcp: BTreeMap<String, Server>,
    pub remotes: Vec<Remote>,
    pub routes: Vec<Route>,
    pub publish: Vec<Published>,
    pub notices: Vec<String>,
    network: Network,
    pub(crate) labels: Vec<(String, Vec<PathPattern>)>,
    pub(crate) log_reads: bool,
    /// The most that the records may take up, in bytes.
    pub log_size: u64,
    log_only: bool,
    pub approvals: Approvals,
    /// The most that is kept for undo, in bytes.
    pub undo_size: u64,
    /// `None` leaves it to the host.
    pub containment: Option<Containment>,
    pub limits: Limits,
    pub telemetry: Vec<Sink>,
    pub presets: BTreeSet<String>,
    pub harnesses: Vec<Harness>,
    pub step_agents: BTreeMap<String, StepAgent>,
    pub(crate) read_only: bool,
    pub(crate) dev: Option<presets::Dev>,
    /// Whether a host that no rule covers is asked about, where `[approvals]` does not say.
    asks_about_hosts: bool,
    /// The servers of a file that is not trusted, which its rules may name.
    dormant: Vec<String>,
    /// Where the user's layer and saved answers are.
    pub(crate) user_directory: PathBuf,
    /// The configuration, the policy, the tools' programs and the trust store, which no sandbox may change.
    pub(crate) own_files: Vec<Traced>,
    /// The directories of this box and of all others, which no sandbox may see.
    pub(crate) state: Vec<PathBuf>,
}

/// No file reads as an empty one in the working directory.
fn no_file(caller: &Caller) -> SourceFile {
    SourceFile::new(caller.cwd.join(FILE_NAME), String::new())
}

fn with_loader<T>(
    file: &SourceFile,
    caller: &Caller,
    use_it: impl FnOnce(&Loader) -> Result<T, LoadError>,
) -> Result<T, LoadError> {
    use_it(&Loader {
        file,
        base: file.path.parent().unwrap_or(&caller.cwd),
        home: &caller.home()?.real,
        caller,
    })
}

impl Loader<'_> {
    /// The box's directory as written, and its workspace.
    fn locate(
        &self,
        document: &raw::Document,
        overrides: &Overrides,
    ) -> Result<(PathBuf, PathBuf), LoadError> {
        let workspace = match &document.agent.workspace {
            Some(text) => self.workspace(text)?,
            None => self.caller.cwd.clone(),
        };
        let mut name = document.name.as_ref().map(|name| self.name(name, MAX_NAME)).transpose()?;
        if let Some(flag) = &overrides.name {
            if !loader::is_name(flag, MAX_NAME) {
                let fix = loader::name_rule(MAX_NAME);
                return Err(LoadError::about("--name", "it is not a valid name", fix));
            }
            if let Some(fixed) = &document.box_dir {
                let cause = "--name cannot choose another box when `box_dir` is set";
                self.require(fixed, name.as_ref() == Some(flag), cause, "drop one of the two")?;
            }
            name = Some(flag.clone());
        }
        let box_dir = match &document.box_dir {
            Some(text) => self.path(text.get_ref()),
            None => {
                // Clients start their servers in any directory, and those must share one history.
                let fixed = document.agent.workspace.is_none() && !document.mcp.is_empty();
                let key = sha256_hex(if fixed { self.base } else { &workspace }.as_os_str().as_bytes());
                let name = name.as_deref().unwrap_or("default");
                self.caller.state_root()?.join(format!("{name}-{}", &key[..16]))
            }
        };
        Ok((box_dir, workspace))
    }

    fn labels(
        &self,
        document: &raw::Document,
        workspace: &Path,
    ) -> Result<Vec<(String, Vec<PathPattern>)>, LoadError> {
        // The default workspace moves with where `box` is started, which must not shed the labels.
        let mut bases = vec![workspace];
        if document.agent.workspace.is_none() && workspace != self.base {
            bases.push(self.base);
        }
        let label = |(name, globs): (&raw::Text, &Vec<raw::Text>)| {
            let text = name.get_ref();
            let valid = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
                && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            let fix = "use letters, digits and `_`, starting with a letter";
            self.require(name, valid, "a policy could not name this label", fix)?;
            let patterns = globs.iter().map(|glob| self.pattern(glob, &bases));
            Ok((text.clone(), patterns.collect::<Result<_, _>>()?))
        };
        document.labels.iter().map(label).collect()
    }

    /// A tool whose program is not installed is left out, with a notice.
    fn tools(
        &self,
        tables: &raw::Table<raw::Process>,
        state: &[PathBuf],
        notices: &mut Vec<String>,
    ) -> Result<BTreeMap<String, Process>, LoadError> {
        let mut tools = BTreeMap::<String, Process>::new();
        for (name, table) in tables {
            self.refuse_server_keys(table)?;
            self.require(name, !table.command.is_empty(), "it has no command", "add `command`")?;
            let mut tool = self.process(table, state)?;
            let search_path = tool.env.get("PATH").map_or(self.caller.search_path(), |path| path.as_ref());
            let found =
                search(tool.command[0].as_ref(), search_path).map(|path| self.caller.cwd.join(path)).next();
            let Some((path, traced)) = found.and_then(|path| Some((path.clone(), Traced::new(&path).ok()?)))
            else {
                notices.push(format!(
                    "{}: `{}` is not installed, so this tool is skipped",
                    self.file.place(name.span().start),
                    tool.command[0]
                ));
                continue;
            };
            let same = |other: &Process| other.command == tool.command;
            self.require(
                name,
                !tools.values().any(same),
                "another tool has the same command",
                "merge the two",
            )?;
            let guards_keys = tool.credential_stores(self.home).next().is_some();
            tool.programs = if guards_keys { Programs::None } else { Programs::Any };
            tool.program = Some((path, traced));
            tools.insert(self.name(name, MAX_TABLE_NAME)?, tool);
        }
        Ok(tools)
    }

    fn size(&self, text: &Option<raw::Text>, default: u64, least: u64) -> Result<u64, LoadError> {
        let Some(text) = text else { return Ok(default) };
        let bytes = |(unit, shift): (&str, u32)| {
            text.get_ref().strip_suffix(unit)?.trim().parse::<u64>().ok()?.checked_mul(1 << shift)
        };
        let size = [("MiB", 20), ("GiB", 30)].into_iter().find_map(bytes).filter(|&size| size >= least);
        size.ok_or_else(|| {
            self.at(
                text,
                crate::source::Mistake::new("it is not a size", "write it like \"64MiB\" or \"2GiB\""),
            )
        })
    }

    fn enforcement(&self, key: &Option<toml::Spanned<raw::PolicyKey>>) -> Result<&'static str, LoadError> {
        let written = key.as_ref().and_then(|key| match key.get_ref() {
            raw::PolicyKey::Table { enforcement, .. } => {
                Some(raw::Text::new(key.span(), enforcement.clone()?))
            }
            raw::PolicyKey::Path(_) => None,
        });
        self.choice(&written, &["enforce", "log_only"], &[])
    }

    fn refuse_server_keys(&self, table: &raw::Process) -> Result<(), LoadError> {
        let keys =
            table.kind.iter().chain(&table.timeout).chain(&table.destinations).chain(table.secrets.keys());
        let mut keys = keys.chain(table.secret.iter().map(|secret| &secret.reference));
        keys.try_for_each(|key| {
            self.require(key, false, "unknown key for this table", "remove it: only `[mcp.*]` has it")
        })
    }
}

impl Config {
    pub fn load(sources: &Sources, caller: &Caller, overrides: &Overrides) -> Result<Self, LoadError> {
        let empty = no_file(caller);
        with_loader(sources.config.as_ref().unwrap_or(&empty), caller, |loader| {
            let (document, mut notices) =
                if sources.untrusted { loader.tightening()? } else { raw::Document::parse(loader.file)? };
            let (box_dir, workspace) = loader.locate(&document, overrides)?;
            let state_root = caller.state_root()?;
            let policy = sources.policy.iter().map(|policy| &policy.path);
            let own_files = [&loader.file.path, &box_dir, &state_root].into_iter().chain(policy);
            let mut own_files: Vec<_> = own_files.map(|path| Traced::partial(path)).collect();
            let box_dir = resolve_existing(&box_dir);
            if let Some(text) = &document.box_dir {
                let encloses = |path: &Path| within(path, &box_dir);
                loader.require(
                    text,
                    ![&workspace, loader.base, loader.home].into_iter().any(encloses),
                    "`box_dir` holds the workspace, this file or your home",
                    "give it a directory of its own, or remove the key",
                )?;
            }
            loader.refuse_server_keys(&document.agent)?;

            let state = vec![
                box_dir.clone(),
                resolve_existing(&state_root),
                resolve_existing(&caller.config_root()?),
            ];
            let server::Servers { local: mcp, remote: remotes, egress } =
                loader.servers(&document.mcp, &state)?;
            notices.extend(mcp.values().filter_map(|server| server.fault.as_ref().map(LoadError::summary)));
            let tools = loader.tools(&document.tool, &state, &mut notices)?;
            own_files.extend(tools.values().filter_map(|tool| Some(tool.program.clone()?.1)));
            let trusted = ["SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"]
                .into_iter()
                .filter_map(|name| caller.var(name))
                .flat_map(std::env::split_paths);
            own_files.extend(
                trusted
                    .filter(|path| !path.as_os_str().is_empty())
                    .map(|path| Traced::partial(&caller.cwd.join(path))),
            );
            let written = document
                .agent
                .workspace
                .as_ref()
                .map_or(workspace.clone(), |text| loader.path(text.get_ref()));
            let mut users = vec!["agent".to_owned()];
            users.extend(document.tool.keys().map(|name| format!("tool.{}", name.get_ref())));
            users.extend(mcp.keys().map(|name| format!("mcp.{name}")));
            let routes = loader.routes(
                document.egress.iter().chain(egress.iter().map(|(name, own)| (name, own))).collect(),
                &users,
            )?;
            let mut config = Self {
                home: caller.home()?,
                search_path: caller.search_path().into(),
                agent: loader.process(&document.agent, &state)?,
                network: loader.network(&document.network, &routes, &remotes)?,
                publish: loader.published(&document)?,
                routes,
                labels: Vec::new(),
                approvals: Approvals::default(),
                presets: loader.presets(&document.presets)?.into_iter().collect(),
                harnesses: Vec::new(),
                step_agents: workflow::built_in(),
                read_only: overrides.read_only,
                dev: None,
                asks_about_hosts: false,
                undo_size: DEFAULT_UNDO_SIZE,
                containment: loader.containment(&document.containment)?,
                limits: loader.limits(&document.limits)?,
                telemetry: loader.sinks(&document.telemetry, &box_dir)?,
                dormant: if sources.untrusted { loader.server_names() } else { Vec::new() },
                user_directory: caller.config_root()?,
                log_reads: document.log.reads,
                log_size: loader.size(&document.log.max_size, DEFAULT_LOG_SIZE, 1)?,
                log_only: loader.enforcement(&document.policy)? == "log_only",
                workspace_trace: Traced::partial(&written),
                box_dir,
                workspace,
                tools,
                mcp,
                remotes,
                notices,
                own_files,
                state,
            };
            let (narrowed, mode) = (
                sources.untrusted && !document.agent.filesystem.read.is_empty(),
                document.network.mode.as_ref(),
            );
            let (denials, ceiling) = config.lay(&sources.layers, caller)?;
            config.step_agents.extend(loader.step_agents(&document.workflow)?);
            config.undo_size = loader.size(&document.undo.max_size, config.undo_size, 0)?;
            if (sources.config.is_none() || sources.untrusted) && overrides.server.is_none() {
                config.presets.extend(presets::implied(overrides.program.as_deref()));
            }
            for name in &overrides.presets {
                config.presets.insert(presets::known(name).map_err(|mistake| mistake.about("--preset"))?);
            }
            config.settle_mode(mode.is_some(), ceiling, sources.untrusted)?;
            for label in loader.labels(&document, &config.workspace)? {
                config.add_label(label, &loader.file.path)?;
            }
            config.approvals = loader.approvals(&document.approvals, config.approvals.clone())?;
            if overrides.server.is_none() {
                config.apply_presets(narrowed, caller)?;
            }
            config.apply(overrides, caller)?;
            config.settle_telemetry();
            config.bind(&denials);
            Ok(config)
        })
    }

    fn apply(&mut self, overrides: &Overrides, caller: &Caller) -> Result<(), LoadError> {
        let mut flagged = Process::default();
        for (flag, paths, rights) in [
            ("--read", &overrides.read, &[Right::Read][..]),
            ("--write", &overrides.write, &[Right::Read, Right::Write]),
        ] {
            for (path, &right) in paths.iter().flat_map(|path| rights.iter().map(move |right| (path, right)))
            {
                flagged.grants.push(self.new_grant(
                    flag,
                    &expand(path, &caller.cwd, &self.home.real),
                    right,
                )?);
            }
        }
        for host in &overrides.allow_hosts {
            flagged.hosts.push(HostPattern::parse(host).map_err(|m| m.about("--allow-host"))?);
        }
        if let Some(server) = &overrides.server {
            return self.add_ad_hoc(server, flagged, caller);
        }
        self.agent.grants.extend(flagged.grants);
        self.agent.hosts.extend(flagged.hosts);
        self.publish.retain(|own| overrides.publish.iter().all(|flag| flag.outer != own.outer));
        self.publish.extend(&overrides.publish);
        Ok(())
    }

    fn new_grant(&self, origin: &str, path: &Path, right: Right) -> Result<Grant, LoadError> {
        Grant::new(path, right, &self.home.real, &self.state).map_err(|mistake| mistake.about(origin))
    }

    pub fn label_names(&self) -> Vec<String> {
        self.labels.iter().map(|(name, _)| name.clone()).collect()
    }

    /// The host directory that a sandbox has as its home.
    pub fn private_home(&self, role: &Role, process: &Process) -> PathBuf {
        self.box_dir.join("home").join(process.qualify(&role.to_string()))
    }

    pub fn load_policy(&self, sources: &Sources) -> Result<Policy, LoadError> {
        let servers: Vec<_> = self.server_names().chain(self.dormant.iter().map(String::as_str)).collect();
        let dev = self
            .has_preset("dev")
            .then(|| SourceFile::new("the dev preset".into(), include_str!("../../presets/dev.dw").into()));
        let layers = sources
            .layers
            .iter()
            .flat_map(|layer| layer.policies.iter().map(|file| (Origin::Binding(&layer.name), file)));
        let own = sources
            .policy
            .iter()
            .map(|file| (if sources.untrusted { Origin::Untrusted } else { Origin::Project }, file));
        let files: Vec<_> = layers.chain(dev.iter().map(|file| (Origin::Preset, file))).chain(own).collect();
        let mut policy = Policy::join(&files, self.label_names(), &servers, &self.home.real)?;
        (policy.log_only, policy.unmatched) = (self.log_only, self.unmatched());
        Ok(policy)
    }

    pub(crate) fn unmatched(&self) -> Unmatched {
        match self.approvals.unmatched {
            Some(true) => Unmatched::Ask,
            None if self.asks_about_hosts => Unmatched::AskAboutHosts,
            _ => Unmatched::Deny,
        }
    }

    /// Where the user's boxes are by default.
    fn state_root(&self) -> &Path {
        &self.state[1]
    }

    /// The box's directory of records, history and pins.
    pub fn private(&self) -> PathBuf {
        self.box_dir.join(PRIVATE)
    }

    pub(crate) fn roles(&self) -> impl Iterator<Item = (Role, &Process)> {
        let tools = self.tools.iter().map(|(name, tool)| (Role::Tool(name.clone()), tool));
        let servers = self.mcp.iter().map(|(name, server)| (Role::Server(name.clone()), &server.process));
        [(Role::Agent, &self.agent)].into_iter().chain(tools).chain(servers)
    }

    pub(crate) fn processes(&self) -> impl Iterator<Item = &Process> {
        self.roles().map(|(_, process)| process)
    }

    pub fn process(&self, role: &Role) -> Option<&Process> {
        self.roles().find(|(own, _)| own == role).map(|(_, process)| process)
    }

    /// The hosts of one sandbox. An MCP server gets only those that its own table names.
    pub fn network_for(&self, role: &Role, process: &Process) -> Network {
        let mut network = self.network.clone();
        if matches!(role, Role::Server(_) | Role::Installer(_)) {
            network.mode = Mode::Blocked;
            network.allow.clear();
        }
        // The user has chosen these registries, and a company's mirror is often at a private address.
        if matches!(role, Role::Installer(_)) {
            network.mode = Mode::Common;
            let registries = REGISTRIES.iter().filter_map(|host| HostPattern::parse(host).ok());
            network.allow_private.extend(registries.chain(process.hosts.iter().cloned()));
        }
        network.allow.extend(process.hosts.iter().cloned());
        network.allow.extend(
            HostPattern::parse(TELEMETRY_HOST).ok().filter(|_| self.may_send_telemetry(role, process)),
        );
        network
    }
}

/// Which table a sandbox runs. Its text form is `input.source`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Agent,
    Tool(String),
    Server(String),
    /// It fetches a server's package.
    Installer(String),
}

impl Role {
    pub(crate) fn named(source: &str) -> Self {
        match source.split_once('.') {
            Some(("tool", name)) => Self::Tool(name.into()),
            Some(("mcp", name)) => Self::Server(name.into()),
            Some((_, name)) => Self::Installer(name.into()),
            None => Self::Agent,
        }
    }
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Agent => f.write_str("agent"),
            Self::Tool(name) => write!(f, "tool.{name}"),
            Self::Server(name) => write!(f, "mcp.{name}"),
            Self::Installer(name) => write!(f, "fetch.{name}"),
        }
    }
}
