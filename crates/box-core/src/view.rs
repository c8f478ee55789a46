//! Which parts of the host's file system one sandbox sees.

use std::cell::LazyCell;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::annex::Annex;
use crate::config::{Config, GIT_CONFIG, Grant, PACKAGE_DIRECTORY, Process, Right, Role, search};
use crate::dev::identity::Identity;
use crate::dev::toolchains;
use crate::paths::{Link, SCRATCH, Traced, credential_stores, expand, is_system, too_broad, within};
use crate::policy::{NamedPath, Policy};
use crate::runtime;

/// A host file or tree, shown at its own path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub path: PathBuf,
    pub writable: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct View {
    pub home: PathBuf,
    /// The host directory that is shown in place of the home.
    pub private_home: PathBuf,
    /// A host directory that is shown at this path. Some servers keep their data in their package.
    pub package: Option<(PathBuf, PathBuf)>,
    /// Parents come before their children.
    pub mounts: Vec<Mount>,
    /// Links outside the mounts, so that paths work as the user spells them.
    pub links: Vec<Link>,
    /// Paths inside the mounts that must not be seen, whether or not they exist yet.
    pub hidden: Vec<PathBuf>,
    /// Host sockets that may be reached.
    pub sockets: Vec<PathBuf>,
    /// Tools' programs, in whose place the agent finds `box`, which asks for the tool.
    pub tools: Vec<PathBuf>,
    /// Read-only files that the host does not have, with their text.
    pub files: Vec<(String, String)>,
    /// Only in Landlock mode, where nothing is mounted and the mediator alone keeps to this view.
    pub annex: Option<Annex>,
}

impl View {
    /// Also returns the grants that apply, which include one for `program` where it needs one.
    pub(crate) fn new(
        config: &Config,
        role: &Role,
        process: &Process,
        policy: &Policy,
        program: Option<&Traced>,
        annex: Option<Annex>,
    ) -> (Self, Vec<Grant>) {
        let home = &config.home.real;
        let stores: Vec<_> = credential_stores(home).map(|(_, real)| real).collect();
        let mut grants = process.grants.clone();
        // A link that a sandbox could have planted must not decide what becomes visible.
        let writable = LazyCell::new(|| writable_trees(config, policy));
        let is_writable = |path: &PathBuf| writable.iter().any(|tree| within(path, tree));
        let planted = |traced: &Traced| traced.links.iter().any(|link| is_writable(&link.path));
        // Under `dev` another run may have had the workspace, even if this one has not.
        let is_exposed =
            |path: &PathBuf| is_writable(path) || (config.dev.is_some() && within(path, &config.workspace));
        let plantable = |traced: &Traced| {
            traced.links.iter().map(|link| &link.path).chain([&traced.real]).any(is_exposed)
        };
        let own = implied_grants(config, role, process, program, &plantable);
        let is_showable = |Grant { path, .. }: &&Grant| {
            let private = config.state.iter().chain(&stores).any(|tree| within(&path.real, tree));
            !(is_system(&path.real) || planted(path) || private || too_broad(&path.real, home))
        };
        grants.extend(own.iter().filter(is_showable).cloned());

        let mut wanted: Vec<_> = grants.iter().map(Grant::mount).collect();
        if *role == Role::Agent {
            wanted.extend(policy.permitted_paths().filter_map(|path| named_mount(&path, config)));
        }
        let named = |store: &PathBuf| wanted.iter().any(|mount| mount.path == *store);
        let unnamed_stores = stores.iter().filter(|store| !named(store));
        let mut hidden: Vec<_> = config.state.iter().chain(unnamed_stores).cloned().collect();
        hidden.retain(|path| wanted.iter().any(|mount| within(path, &mount.path)));
        hidden.sort();
        hidden.dedup_by(|inner, outer| within(inner, outer));

        let sockets: Vec<_> = process.sockets.iter().map(|socket| socket.real.clone()).collect();
        wanted.extend(sockets.iter().map(|path| Mount { path: path.clone(), writable: false }));
        wanted.iter_mut().for_each(|mount| mount.writable &= !config.read_only);
        let mounts = fewest(wanted, &hidden);

        // A project's own files must look as they are, and the agent needs its own program and shell.
        let replaceable = |tool: &&Traced| {
            *role == Role::Agent
                && annex.is_none()
                && program.is_none_or(|program| program.real != tool.real)
                && !crate::launch::is_shell(&tool.real)
                && (is_system(&tool.real) || !mounts.iter().any(|mount| within(&tool.real, &mount.path)))
        };
        let replaced: Vec<_> = config
            .tools
            .values()
            .filter_map(|tool| Some(&tool.program.as_ref()?.1))
            .filter(replaceable)
            .collect();
        let mut tools: Vec<_> = replaced.iter().map(|tool| tool.real.clone()).collect();
        tools.sort();
        tools.dedup();

        let traced = grants.iter().map(|grant| &grant.path).chain(&process.sockets).chain(replaced);
        let mut links: Vec<_> = (traced.chain([&config.home]).chain(own.iter().map(|grant| &grant.path)))
            .flat_map(|path| path.links.iter().cloned())
            .filter(|link| !is_system(&link.path))
            .filter(|link| !mounts.iter().any(|mount| within(&link.path, &mount.path)))
            .collect();
        links.sort();
        links.dedup();

        let private_home = config.private_home(role, process);
        let package = process.package.clone().map(|installed| (installed, home.join(PACKAGE_DIRECTORY)));
        let files =
            own_files(config, role, &sockets, annex.as_ref(), &|path| plantable(&Traced::partial(path)));
        (
            Self {
                home: home.clone(),
                private_home,
                package,
                mounts,
                links,
                hidden,
                sockets,
                tools,
                files,
                annex,
            },
            grants,
        )
    }

    /// The innermost mount that holds `path`.
    pub fn mount_of(&self, path: &Path) -> Option<&Mount> {
        self.mounts.iter().rfind(|mount| within(path, &mount.path)).filter(|_| !self.is_annexed(path))
    }

    pub(crate) fn hides(&self, path: &Path) -> bool {
        let shown_inside = |tree| self.mount_of(path).is_some_and(|mount| within(&mount.path, tree));
        self.hidden.iter().any(|tree| within(path, tree) && !shown_inside(tree))
    }

    pub(crate) fn is_scratch(&self, path: &Path) -> bool {
        if self.annex.is_some() {
            return self.is_annexed(path) && self.scratch_trees().any(|tree| within(path, tree));
        }
        self.mount_of(path).is_none()
            && (SCRATCH.iter().any(|tree| within(path, tree)) || within(path, &self.home))
    }
}

impl Grant {
    fn mount(&self) -> Mount {
        Mount { path: self.path.real.clone(), writable: self.right == Right::Write }
    }
}

/// What a sandbox needs that no table names: its program, and what the presets find.
fn implied_grants(
    config: &Config,
    role: &Role,
    process: &Process,
    program: Option<&Traced>,
    plantable: &dyn Fn(&Traced) -> bool,
) -> Vec<Grant> {
    let (home, mut programs) = (&config.home.real, Vec::from_iter(program.cloned()));
    let search_path = process.env.get("PATH").map_or(&*config.search_path, OsStr::new);
    let has_presets = *role == Role::Agent && !config.presets.is_empty();
    if has_presets || matches!(role, Role::Server(_) | Role::Installer(_)) {
        let mut interpreter = process.interpreter.iter().flat_map(|name| search(name.as_ref(), search_path));
        programs.extend(interpreter.find(|path| path.is_absolute()).and_then(|path| Traced::new(&path).ok()));
        let needed = programs.iter().flat_map(|program| runtime::needs(program, search_path, plantable));
        programs.extend(needed.collect::<Vec<_>>());
    }
    if let Some(dev) = config.dev.as_ref().filter(|_| has_presets) {
        programs.extend(toolchains::find(search_path, &dev.homes, home, plantable));
    }
    let instructions = config.harnesses.iter().filter(|_| has_presets).flat_map(|own| own.instructions(home));
    let instructions = instructions.filter_map(|path| Traced::new(&path).ok()).filter(|own| !plantable(own));
    let programs = programs.into_iter().map(|path| Grant { path, right: Right::Exec });
    programs.chain(instructions.map(|path| Grant { path, right: Right::Read })).collect()
}

/// The files that the presets give a sandbox.
fn own_files(
    config: &Config,
    role: &Role,
    sockets: &[PathBuf],
    annex: Option<&Annex>,
    plantable: &dyn Fn(&Path) -> bool,
) -> Vec<(String, String)> {
    let harnesses = config.harnesses.iter().filter(|_| *role == Role::Agent);
    let mut files: Vec<_> = harnesses.flat_map(|own| own.files.clone()).collect();
    if let Some(dev) = config.dev.as_ref().filter(|_| matches!(role, Role::Agent | Role::Tool(_))) {
        let identity = Identity { home: &config.home.real, workspace: &config.workspace, plantable };
        let signs = dev.ssh_agent.as_ref().is_some_and(|agent| sockets.contains(agent));
        let names = [GIT_CONFIG, "/etc/gitignore"];
        let ignored = annex.map_or(names[1].into(), |annex| annex.place(names[1]));
        files.extend(names.map(String::from).into_iter().zip(identity.compose(
            &dev.git_files,
            signs,
            &ignored.to_string_lossy(),
        )));
    }
    files
}

/// The host trees that some sandbox of this box can change.
pub(crate) fn writable_trees(config: &Config, policy: &Policy) -> Vec<PathBuf> {
    let granted = config.processes().flat_map(|process| &process.grants).map(Grant::mount);
    let permitted = policy.permitted_paths().filter_map(|path| named_mount(&path, config));
    granted.chain(permitted).filter(|mount| mount.writable).map(|mount| mount.path).collect()
}

/// What must be visible for a permit that names a path to have any effect.
fn named_mount(named: &NamedPath, config: &Config) -> Option<Mount> {
    let home = &config.home.real;
    if !(named.prefix.starts_with('/') || named.prefix.starts_with("~/")) {
        return None;
    }
    let path = expand(named.prefix, home, home);
    // Policy sees true paths, so one with a link in it names nothing.
    let showable = |path: &Path| {
        path.canonicalize().is_ok_and(|real| real == path)
            && !too_broad(path, home)
            && !within(path, "/dev")
            && (named.changes || !is_system(path))
            && !config.state.iter().any(|own| within(path, own))
    };
    // The directory stands in for names that are only begun, or for a file yet to be made.
    let needs_directory = if named.exact {
        named.changes && !path.exists()
    } else {
        !named.prefix.ends_with('/') && !path.exists()
    };
    let in_store = || credential_stores(home).any(|(_, real)| within(&path, real));
    let path = if needs_directory && !in_store() { path.parent()?.to_owned() } else { path };
    showable(&path).then_some(Mount { path, writable: named.changes })
}

/// Drops each mount that a parent already provides: a needless one would break renames across it.
fn fewest(mut wanted: Vec<Mount>, hidden: &[PathBuf]) -> Vec<Mount> {
    wanted.sort_by(|a, b| a.path.cmp(&b.path).then(b.writable.cmp(&a.writable)));
    let mut mounts: Vec<Mount> = Vec::new();
    for mount in wanted {
        let provides = |parent: &Mount| {
            within(&mount.path, &parent.path)
                && (parent.writable || !mount.writable)
                && !hidden.iter().any(|tree| within(&mount.path, tree) && !within(&parent.path, tree))
        };
        if !mounts.iter().any(provides) {
            mounts.push(mount);
        }
    }
    mounts
}
