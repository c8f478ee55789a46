//! The system's and the user's files, which bind every box, and a project's that is not trusted yet.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Caller, Config, Containment, FILE_NAME, Loader, Process, Sources, raw};
use crate::network::Mode;
use crate::paths::{Traced, credential_stores, resolve_existing, within};
use crate::{LoadError, SourceFile};

/// What a layer may set.
const SHARED: [&str; 19] = [
    "agent.env",
    "agent.env_pass",
    "agent.filesystem",
    "agent.sockets",
    "approvals",
    "containment",
    "labels",
    "limits",
    "log.reads",
    "network.allow",
    "network.allow_private",
    "network.deny",
    "network.mode",
    "network.passthrough",
    "policy",
    "presets",
    "telemetry",
    "undo.max_size",
    "workflow",
];
/// What is read of a file that is not trusted. Of the grants and the mode, only what narrows the defaults is used.
const TIGHTENING: [&str; 12] = [
    "agent.filesystem.deny",
    "agent.filesystem.deny_write",
    "agent.filesystem.read",
    "agent.filesystem.write",
    "labels",
    "limits.memory",
    "limits.processes",
    "limits.time",
    "log.reads",
    "network.deny",
    "network.mode",
    "policy.source",
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    /// `system` or `user`.
    pub name: String,
    pub config: Option<SourceFile>,
    pub policies: Vec<SourceFile>,
}

impl Layer {
    /// Those that have a file, from the top. One of the project's own files is not also a layer's.
    pub(super) fn read_all(project: &Sources, caller: &Caller) -> Result<Vec<Self>, LoadError> {
        let is_own = |path: &Path| {
            project
                .config
                .iter()
                .chain(&project.policy)
                .any(|file| resolve_existing(&file.path) == resolve_existing(path))
        };
        // One that cannot be looked at must not be taken for absent.
        let is_there = |path: &PathBuf| {
            !path.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
                && !is_own(path)
        };
        let mut layers = Vec::new();
        for (name, directory) in [("system", PathBuf::from("/etc/box")), ("user", caller.config_root()?)] {
            let [config, policy] =
                [FILE_NAME, "policy.dw"].map(|file| Some(directory.join(file)).filter(is_there));
            let named = config.map_or(Ok(Sources::default()), |path| Sources::read_own(&path, caller))?;
            let unnamed = policy.filter(|path| {
                named.policy.as_ref().is_none_or(|own| resolve_existing(&own.path) != resolve_existing(path))
            });
            let policies: Vec<_> = named
                .policy
                .into_iter()
                .chain(unnamed.map(|path| SourceFile::read(&path)).transpose()?)
                .collect();
            if named.config.is_some() || !policies.is_empty() {
                layers.push(Self { name: name.into(), config: named.config, policies });
            }
        }
        Ok(layers)
    }
}

impl Loader<'_> {
    /// What counts of a file that is not trusted, and a notice of the rest.
    pub(super) fn tightening(&self) -> Result<(raw::Document, Vec<String>), LoadError> {
        let (mut document, others) = raw::Document::parse_only(self.file, &TIGHTENING)?;
        let lists = &mut document.agent.filesystem;
        let is_outside = |text: &mut raw::Text| {
            !self.path(text.get_ref()).canonicalize().is_ok_and(|real| {
                within(&real, &self.caller.cwd)
                    && !credential_stores(self.home).any(|(_, store)| within(&real, store))
            })
        };
        let grants: Vec<_> =
            lists.read.extract_if(.., is_outside).chain(lists.write.extract_if(.., is_outside)).collect();
        // Only the true path, since a grant's links are shown too.
        for text in lists.read.iter_mut().chain(&mut lists.write) {
            *text.get_mut() = resolve_existing(&self.path(text.get_ref())).to_string_lossy().into();
        }
        let ignored = others
            .iter()
            .map(|key| format!("`{}`", key.get_ref()))
            .chain(grants.iter().map(|text| format!("the grant of {}", text.get_ref())));
        let ignored: Vec<_> =
            ignored.chain(document.policy.as_ref().map(|_| "any permit in its policy".into())).collect();
        let listed =
            if ignored.is_empty() { String::new() } else { format!(" Ignored: {}.", ignored.join(", ")) };
        Ok((
            document,
            vec![format!(
                "{} is not trusted as it is now, so it can only tighten the defaults.{listed} Read it, and run `box trust`",
                self.file.path.display()
            )],
        ))
    }

    pub(super) fn server_names(&self) -> Vec<String> {
        let table = self.file.text.parse::<toml::Table>().unwrap_or_default();
        table
            .get("mcp")
            .and_then(toml::Value::as_table)
            .map(|servers| servers.keys().cloned().collect())
            .unwrap_or_default()
    }
}

impl Config {
    /// Adds what the layers say. Returns what no sandbox of the box may reach or change, and the loosest mode that they leave.
    pub(super) fn lay(
        &mut self,
        layers: &[Layer],
        caller: &Caller,
    ) -> Result<(Process, Option<Mode>), LoadError> {
        let (mut denials, mut ceiling) = (Process::default(), None::<Mode>);
        for layer in layers {
            self.own_files
                .extend(layer.config.iter().chain(&layer.policies).map(|file| Traced::partial(&file.path)));
            let Some(file) = &layer.config else { continue };
            let (document, others) = raw::Document::parse_only(file, &SHARED)?;
            if let Some(key) = others.first() {
                let cause = format!("`{}` cannot be set for every box", key.get_ref());
                return Err(file.error(
                    key.span().start,
                    cause,
                    format!("move it to a box's own file. A layer may set: {}", SHARED.join(", ")),
                ));
            }
            let (workspace, home) = (self.workspace.clone(), self.home.real.clone());
            let loader = Loader { file, base: &workspace, home: &home, caller };
            if let Some(key) = &document.policy {
                loader.require(
                    key,
                    loader.enforcement(&document.policy)? == "enforce",
                    "a layer's policy is always enforced",
                    "remove `enforcement`",
                )?;
            }
            let (agent, network) = (
                loader.process(&document.agent, &self.state)?,
                loader.network(&document.network, &self.routes, &self.remotes)?,
            );
            denials.deny.extend(agent.deny);
            denials.deny_write.extend(agent.deny_write);
            self.agent.grants.extend(agent.grants);
            self.agent.sockets.extend(agent.sockets);
            self.agent.env_pass.extend(agent.env_pass);
            agent.env.into_iter().for_each(|(name, value)| _ = self.agent.env.entry(name).or_insert(value));
            ceiling = ceiling.into_iter().chain(document.network.mode.as_ref().map(|_| network.mode)).min();
            self.network.add(network);
            // Its paths are the file's own, not each workspace's.
            let beside = Loader { base: file.path.parent().unwrap_or(&home), ..loader };
            self.approvals = beside.approvals(&document.approvals, self.approvals.clone())?;
            self.telemetry.extend(beside.sinks(&document.telemetry, &self.box_dir)?);
            self.step_agents.extend(beside.step_agents(&document.workflow)?);
            self.presets.extend(loader.presets(&document.presets)?);
            self.limits = self.limits.and(loader.limits(&document.limits)?);
            // Whoever demands namespaces has them.
            self.containment = match (self.containment, loader.containment(&document.containment)?) {
                (Some(Containment::Landlock) | None, Some(layers)) => Some(layers),
                (own, _) => own,
            };
            self.log_reads |= document.log.reads;
            self.undo_size = loader.size(&document.undo.max_size, self.undo_size, 0)?;
            for label in loader.labels(&document, &workspace)? {
                self.add_label(label, &file.path)?;
            }
        }
        Ok((denials, ceiling))
    }

    /// A box that has not `chosen` a mode has the layers'. One that has, has none looser.
    pub(super) fn settle_mode(
        &mut self,
        chosen: bool,
        ceiling: Option<Mode>,
        untrusted: bool,
    ) -> Result<(), LoadError> {
        let usual = if self.has_preset("dev") { Mode::Common } else { Mode::Blocked };
        self.network.mode = if chosen { self.network.mode } else { ceiling.unwrap_or(usual) };
        self.asks_about_hosts =
            self.has_preset("dev") && self.network.mode.min(ceiling.unwrap_or(usual)) != Mode::Blocked;
        let Some(ceiling) = ceiling.or(untrusted.then_some(usual)) else { return Ok(()) };
        if self.log_only && ceiling != Mode::Open {
            return Err(LoadError::about(
                "enforcement = \"log_only\"",
                "it would open the network, and a layer sets `network.mode`",
                "remove one of the two",
            ));
        } else if self.network.mode > ceiling {
            let why =
                if untrusted { "this file is not trusted" } else { "a layer above sets a stricter one" };
            self.notices.push(format!("`network.mode` is ignored: {why}"));
        }
        self.network.mode = self.network.mode.min(ceiling);
        Ok(())
    }

    /// A label that could be widened from below could loosen a rule above.
    pub(super) fn add_label(
        &mut self,
        label: (String, Vec<crate::pattern::PathPattern>),
        file: &Path,
    ) -> Result<(), LoadError> {
        if self.labels.iter().any(|(name, _)| *name == label.0) {
            return Err(LoadError::about(
                file.display(),
                format!("a layer above has a label `{}` already", label.0),
                "rename this one",
            ));
        }
        self.labels.push(label);
        Ok(())
    }

    /// Applies what [`Self::lay`] has returned, once every table is there.
    pub(super) fn bind(&mut self, denials: &Process) {
        let servers = self.mcp.values_mut().map(|server| &mut server.process);
        for process in [&mut self.agent].into_iter().chain(self.tools.values_mut()).chain(servers) {
            process.deny.extend(denials.deny.iter().cloned());
            process.deny_write.extend(denials.deny_write.iter().cloned());
        }
    }
}
