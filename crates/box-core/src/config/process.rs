//! Process tables: a command and what its sandbox is granted.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{Loader, raw};
use crate::host::HostPattern;
use crate::paths::{Traced, credential_stores, expand, too_broad, within};
use crate::pattern::PathPattern;
use crate::source::Mistake;
use crate::{FileOperation, LoadError};

/// The variables that point TLS clients at the gateway's CA.
pub const CA_VARIABLES: &[&str] = &[
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "CODEX_CA_CERTIFICATE",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HEX_CACERTS_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    Metadata,
    List,
    Read,
    Write,
    /// Includes reading, without which neither a script nor a library loads.
    Exec,
}

impl Right {
    pub(crate) fn covers(self, operation: FileOperation) -> bool {
        match self {
            Self::Metadata => false,
            Self::List => operation == FileOperation::Enumerate,
            Self::Read | Self::Exec => !operation.changes(),
            Self::Write => operation.changes(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Grant {
    pub(crate) path: Traced,
    pub(crate) right: Right,
}

#[derive(Clone, Debug, Default)]
pub struct Process {
    pub command: Vec<String>,
    pub workspace: Option<PathBuf>,
    pub env: BTreeMap<String, String>,
    pub env_pass: Vec<String>,
    pub(crate) grants: Vec<Grant>,
    pub(crate) deny: Vec<PathPattern>,
    pub(crate) deny_write: Vec<PathPattern>,
    pub(crate) sockets: Vec<Traced>,
    pub(crate) hosts: Vec<HostPattern>,
    pub(crate) programs: Programs,
    /// A tool's program, which is found once so that the agent cannot change what it is.
    pub program: Option<(PathBuf, Traced)>,
    /// Tells apart sandboxes of one name that must not share a home.
    pub instance: Option<String>,
    /// The host directory that holds a server's package, and the program that runs what is in it.
    pub package: Option<PathBuf>,
    pub interpreter: Option<PathBuf>,
}

/// What a sandbox may launch besides its command and its `exec` list. A forbid always applies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Programs {
    #[default]
    AsPermitted,
    Any,
    /// Nothing, whatever the policy permits: the agent picks this tool's arguments, and it can read a key.
    None,
}

impl Process {
    /// `name`, made particular to this instance.
    pub fn qualify(&self, name: &str) -> String {
        self.instance.as_ref().map_or(name.into(), |instance| format!("{name}@{instance}"))
    }

    /// Whether it can change anything in `tree`.
    pub fn can_change(&self, tree: &Path) -> bool {
        let overlaps = |path: &Path| within(path, tree) || within(tree, path);
        self.grants.iter().any(|grant| grant.right == Right::Write && overlaps(&grant.path.real))
    }

    pub fn is_granted(&self, path: &Path) -> bool {
        self.grants.iter().any(|grant| within(path, &grant.path.real))
    }

    /// The credential stores that its grants name, or name something in.
    pub(crate) fn credential_stores(&self, home: &Path) -> impl Iterator<Item = PathBuf> {
        let named = |real: &Path| self.grants.iter().any(|grant| within(&grant.path.real, real));
        credential_stores(home).filter(move |(_, real)| named(real)).map(|(name, _)| name)
    }
}

impl Grant {
    /// `state` is the box's own directories, which no grant may name.
    pub(super) fn new(path: &Path, right: Right, home: &Path, state: &[PathBuf]) -> Result<Self, Mistake> {
        let shown = path.display();
        let path = Traced::new(path).map_err(|error| {
            Mistake::new(format!("cannot grant {shown}: {error}"), "create it, or remove the grant")
        })?;
        if too_broad(&path.real, home) {
            return Err(Mistake::new(
                format!("{shown} is too broad to grant: it holds your home or the host's own state"),
                "name the directories inside it that are needed",
            ));
        }
        if state.iter().any(|own| within(&path.real, own)) {
            return Err(Mistake::new(
                format!("{shown} is part of box's own state, which no sandbox may see"),
                "remove the grant, or move `box_dir`",
            ));
        }
        Ok(Self { path, right })
    }
}

impl Loader<'_> {
    pub(super) fn process(&self, raw: &raw::Process, state: &[PathBuf]) -> Result<Process, LoadError> {
        if let Some(contain) = raw.network.contain_egress.as_ref().filter(|on| !on.get_ref()) {
            return Err(self.unimplemented(contain, "`contain_egress = false`"));
        }
        raw.env.values().try_for_each(|text| self.refuse_nul(text))?;
        for name in raw.env.keys().chain(&raw.env_pass) {
            self.variable(name)?;
        }
        let command = self.command(&raw.command, &raw.secrets)?;
        let patterns = |list: &[raw::Text]| -> Result<Vec<_>, LoadError> {
            list.iter().map(|text| self.pattern(text, &[self.base])).collect()
        };
        Ok(Process {
            command,
            workspace: raw.workspace.as_ref().map(|text| self.workspace(text)).transpose()?,
            env: raw.env.iter().map(|(k, v)| (k.get_ref().clone(), v.get_ref().clone())).collect(),
            env_pass: raw.env_pass.iter().map(|name| name.get_ref().clone()).collect(),
            grants: self.grants(&raw.filesystem, state)?,
            deny: patterns(&raw.filesystem.deny)?,
            deny_write: patterns(&raw.filesystem.deny_write)?,
            sockets: self.sockets(&raw.sockets)?,
            hosts: self.hosts(&raw.network.allow)?,
            ..Process::default()
        })
    }

    fn refuse_nul(&self, text: &raw::Text) -> Result<(), LoadError> {
        self.require(text, !text.get_ref().contains('\0'), "it holds a NUL", "remove it")
    }

    /// A word with a space in it is taken for a script, which expands its own variables.
    fn refuse_variables(&self, word: &raw::Text, secrets: &raw::Table<raw::Text>) -> Result<(), LoadError> {
        let text = word.get_ref();
        let is_unknown = |name: &&str| {
            !name.starts_with("OTEL_") && secrets.keys().all(|own| own.get_ref().as_str() != *name)
        };
        let mut names = text.split("${").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
        let Some(name) = names.find(is_unknown).filter(|_| !text.contains(char::is_whitespace)) else {
            return Ok(());
        };
        let fix = "write its value, run the command by `sh -c`, or name it in an MCP server's `secrets`";
        Err(self.at(word, Mistake::new(format!("nothing expands `${{{name}}}` here"), fix)))
    }

    /// `secrets` are filled in when it starts.
    pub(super) fn command(
        &self,
        written: &[raw::Text],
        secrets: &raw::Table<raw::Text>,
    ) -> Result<Vec<String>, LoadError> {
        written.iter().try_for_each(|word| self.refuse_nul(word))?;
        written.iter().skip(1).try_for_each(|word| self.refuse_variables(word, secrets))?;
        let program = written.iter().take(1).map(|word| Ok(word.get_ref().clone()));
        let words = program.chain(written.iter().skip(1).map(|word| self.expand_telemetry(word)));
        let mut command = words.collect::<Result<Vec<_>, _>>()?;
        if let Some(program) = command.first_mut().filter(|program| program.contains('/')) {
            *program = self.path(program).to_string_lossy().into_owned();
        }
        Ok(command)
    }

    fn grants(&self, lists: &raw::Filesystem, state: &[PathBuf]) -> Result<Vec<Grant>, LoadError> {
        let mut grants = Vec::new();
        for (list, right, single) in [
            (&lists.read, Right::Read, false),
            (&lists.write, Right::Write, false),
            (&lists.read_file, Right::Read, true),
            (&lists.write_file, Right::Write, true),
            (&lists.list, Right::List, false),
            (&lists.metadata, Right::Metadata, false),
            (&lists.exec, Right::Exec, false),
        ] {
            for text in list {
                self.require(text, !text.get_ref().is_empty(), "the path is empty", "name a path")?;
                let grant = Grant::new(&self.path(text.get_ref()), right, self.home, state)
                    .map_err(|mistake| self.at(text, mistake))?;
                self.require(
                    text,
                    !(single && grant.path.real.is_dir()),
                    "it is a directory, and this list takes files",
                    "move it to `read` or `write`",
                )?;
                grants.push(grant);
            }
        }
        Ok(grants)
    }

    /// A socket whose variable is unset, or that is not there, is simply not reachable.
    fn sockets(&self, list: &[raw::Text]) -> Result<Vec<Traced>, LoadError> {
        let mut sockets = Vec::new();
        for text in list {
            let written = text.get_ref();
            let path = match written.strip_prefix('$') {
                Some(rest) => {
                    let (name, below) = rest.split_once('/').unwrap_or((rest, ""));
                    let Some(value) = self.caller.var(name) else { continue };
                    expand(Path::new(value).join(below), &self.caller.cwd, self.home)
                }
                None => self.path(written),
            };
            if let Ok(socket) = Traced::new(&path) {
                use std::os::unix::fs::FileTypeExt;
                let is_socket = socket.real.metadata().is_ok_and(|m| m.file_type().is_socket());
                self.require(text, is_socket, "it is not a socket", "name the socket itself")?;
                sockets.push(socket);
            }
        }
        Ok(sockets)
    }

    pub(super) fn workspace(&self, text: &raw::Text) -> Result<PathBuf, LoadError> {
        let path = self.path(text.get_ref());
        path.canonicalize().ok().filter(|real| real.is_dir()).ok_or_else(|| {
            let cause = format!("{} is not a directory", path.display());
            self.at(text, Mistake::new(cause, "create it, or name another workspace"))
        })
    }

    pub(super) fn variable(&self, name: &raw::Text) -> Result<String, LoadError> {
        let text = name.get_ref();
        self.require(
            name,
            !text.is_empty() && !text.contains(['=', '\0']),
            "it is not a variable's name",
            "write the name alone",
        )?;
        self.require(
            name,
            text != "PWD" && !CA_VARIABLES.contains(&text.as_str()),
            &format!("box sets {text} itself"),
            "remove it; to trust another CA upstream, set SSL_CERT_FILE for `box`",
        )?;
        Ok(text.clone())
    }
}
