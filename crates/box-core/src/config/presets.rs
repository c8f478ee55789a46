//! What `dev` and the agents' presets add to a configuration.

use std::path::Path;

use super::{Caller, Config, Loader, Programs, Right, Route, Source, raw};
use crate::LoadError;
use crate::dev::{identity, repository_elsewhere, toolchains};
use crate::harness::{Harness, Key, LoginStore};
use crate::host::{HOST_LOOPBACK, HostPattern, after_loopback};
use crate::place::Place;
use crate::source::Mistake;

/// Where a sandbox finds the user's git identity.
pub(crate) const GIT_CONFIG: &str = "/etc/gitconfig";

const PNPM_STORE: &str = ".cache/pnpm/store";

/// Where the `dev` preset looks, which it does only when a sandbox starts.
#[derive(Debug)]
pub(crate) struct Dev {
    pub homes: toolchains::Homes,
    pub git_files: Vec<std::path::PathBuf>,
    pub ssh_agent: Option<std::path::PathBuf>,
}

pub(super) fn known(name: &str) -> Result<String, Mistake> {
    let names: Vec<_> = ["dev"].into_iter().chain(Harness::known().map(|(name, _)| name)).collect();
    let mistake = || {
        Mistake::new(format!("there is no preset \"{name}\""), format!("use one of: {}", names.join(", ")))
    };
    names.contains(&name).then(|| name.into()).ok_or_else(mistake)
}

/// Those of a box that has no file to go by.
pub(super) fn implied(program: Option<&str>) -> impl Iterator<Item = String> {
    ["dev"].into_iter().chain(program.and_then(Harness::implied_by)).map(String::from)
}

impl Loader<'_> {
    pub(super) fn presets(&self, names: &[raw::Text]) -> Result<Vec<String>, LoadError> {
        names.iter().map(|name| known(name.get_ref()).map_err(|mistake| self.at(name, mistake))).collect()
    }
}

impl Config {
    pub fn has_preset(&self, name: &str) -> bool {
        self.presets.contains(name)
    }

    /// Unless the file has `narrowed` the grants, `dev` gives the whole workspace.
    pub(super) fn apply_presets(&mut self, narrowed: bool, caller: &Caller) -> Result<(), LoadError> {
        let named: Vec<_> = self.presets.iter().filter_map(|name| Harness::named(name)).collect();
        for harness in named.into_iter().chain(self.has_preset("dev").then(Harness::dev)) {
            self.apply_harness(&harness, caller)
                .map_err(|mistake| mistake.about(format!("the {} preset", harness.name)))?;
            self.harnesses.push(harness);
        }
        if self.has_preset("dev") { self.apply_dev(narrowed, caller) } else { Ok(()) }
    }

    /// Brings the agent's private home up to date, and says what could not be.
    pub fn furnish(&self) -> Vec<String> {
        let (home, private_home) = (&self.home.real, self.private_home(&super::Role::Agent, &self.agent));
        // Before version 11, pnpm reads only a variable that npm warns of.
        let settings = private_home.join(".config/pnpm/rc");
        if self.dev.is_some() && settings.symlink_metadata().is_err() {
            let _ = Place::write(&settings, format!("store-dir=~/{PNPM_STORE}\n").as_bytes());
        }
        let logins = self.harnesses.iter().filter_map(|own| self.share_login(own).err());
        let settings = self.harnesses.iter().flat_map(|own| own.copy_settings(home, &private_home));
        settings.chain(logins.map(|cause| format!("the login is not shared: {cause}"))).collect()
    }

    /// Takes in a login that has just been made, or gives the agent the one that the user has.
    pub fn share_login(&self, harness: &Harness) -> std::io::Result<()> {
        let (store, home) = (
            LoginStore::new(self.state_root(), harness.name),
            self.private_home(&super::Role::Agent, &self.agent),
        );
        harness.login.as_ref().map_or(Ok(()), |login| store.share(login, &home))
    }

    /// Whether the agent can ask for a page to be opened outside.
    pub fn has_browser(&self) -> bool {
        !self.presets.is_empty()
    }

    fn set_default(&mut self, variable: &str, value: impl Into<String>) {
        if !self.agent.env_pass.iter().any(|own| own == variable) {
            self.agent.env.entry(variable.into()).or_insert(value.into());
        }
    }

    fn apply_dev(&mut self, narrowed: bool, caller: &Caller) -> Result<(), LoadError> {
        let home = self.home.real.clone();
        if crate::paths::too_broad(&self.workspace, &home) {
            let cause = "by default the working directory is granted, and this one holds your home or the host's own state";
            return Err(LoadError::about(
                self.workspace.display(),
                cause,
                "change to a project's directory, or pass --config",
            ));
        }
        self.agent.programs = Programs::Any;
        let trees = [Some(self.workspace.clone()), repository_elsewhere(&self.workspace)];
        for tree in trees.iter().flatten().filter(|_| !narrowed) {
            for right in [Right::Read, Right::Write] {
                self.agent.grants.push(self.new_grant("the working directory", tree, right)?);
            }
        }
        // The home is another mount than the workspace. For that pnpm would put its store in the project.
        self.set_default("pnpm_config_store_dir", home.join(PNPM_STORE).to_string_lossy());
        let ssh_agent = caller.var("SSH_AUTH_SOCK").and_then(|path| Path::new(path).canonicalize().ok());
        if self.agent.sockets.iter().any(|socket| Some(&socket.real) == ssh_agent.as_ref()) {
            self.agent.env_pass.push("SSH_AUTH_SOCK".into());
        }
        let (homes, git_files) = (toolchains::Homes::new(caller, &home), identity::files(caller, &home));
        self.dev = Some(Dev { homes, git_files, ssh_agent });
        Ok(())
    }

    fn apply_harness(&mut self, harness: &Harness, caller: &Caller) -> Result<(), Mistake> {
        self.agent.env_pass.extend(harness.env_pass.iter().cloned());
        harness.env.iter().for_each(|(name, value)| self.set_default(name, value));
        for host in harness.hosts.iter().chain(harness.login.iter().flat_map(|login| &login.token_hosts)) {
            self.agent.hosts.push(HostPattern::parse(host)?);
        }
        for key in &harness.keys {
            let destinations =
                self.base_url(key, caller)?.map_or_else(|| key.destinations.clone(), |own| vec![own]);
            let is_set = |route: &Route| route.variable.as_ref() == Some(&key.variable);
            if caller.var(&key.variable).is_some()
                && !self.routes.iter().any(is_set)
                && !self.agent.env_pass.contains(&key.variable)
            {
                let source = Source::Variable(key.variable.clone());
                self.add_route(Route::of_preset(harness.name, source, Some(key), &destinations)?);
            }
        }
        let aws = Source::aws("", caller, &self.home.real);
        if !harness.aws.is_empty()
            && (caller.var("AWS_ACCESS_KEY_ID").is_some() || aws.files().iter().any(|file| file.exists()))
        {
            self.add_route(Route::of_preset(harness.name, aws, None, &harness.aws)?);
        }
        if let Some(login) = &harness.login {
            let source = Source::Login {
                login: login.clone().into(),
                store: LoginStore::new(self.state_root(), harness.name),
                home: self.private_home(&super::Role::Agent, &self.agent),
            };
            self.add_route(Route::of_preset(harness.name, source, None, &login.destinations)?);
        }
        Ok(())
    }

    /// A host that is not intercepted gets no secret.
    fn add_route(&mut self, route: Route) {
        self.agent
            .hosts
            .extend(route.hosts().filter(|own| !self.agent.hosts.contains(own)).collect::<Vec<_>>());
        if !self.network.passthrough.iter().any(|host| route.overlaps(host)) {
            self.routes.push(route);
        }
    }

    /// The server that the user has named in place of the maker's, which may well be a private one.
    fn base_url(&mut self, key: &Key, caller: &Caller) -> Result<Option<String>, Mistake> {
        let Some(variable) = &key.base_url else { return Ok(None) };
        let inherited = || caller.var(variable).map(|url| url.to_string_lossy().into_owned());
        let Some(mut url) = self.agent.env.get(variable).cloned().or_else(inherited) else { return Ok(None) };
        let mistake = || {
            Mistake::new(format!("{variable} is not a URL, or has a login in it"), "correct it, or unset it")
        };
        let (scheme, rest) =
            url.split_once("://").filter(|(_, rest)| !rest.contains('@')).ok_or_else(mistake)?;
        let (written, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let place = after_loopback(written).map_or(written.into(), |port| format!("{HOST_LOOPBACK}{port}"));
        url = format!("{scheme}://{place}{path}");
        let host = HostPattern::parse(&place).map_err(|_| mistake())?;
        self.agent.env.insert(variable.clone(), url);
        self.network.allow_private.push(host.clone());
        self.agent.hosts.push(host);
        Ok(Some(place))
    }
}
