//! Turns a file operation on a true path into a request, with what the grants say about it.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;

use crate::annex::Annex;
use crate::config::{Config, Grant, Process, Programs, Right, Role};
use crate::dev::{UserSecrets, toolchains};
use crate::paths::{Traced, is_runtime, is_system, resolve_existing, spell, too_broad, within};
use crate::pattern::PathPattern;
use crate::policy::Policy;
use crate::protect::{Committed, Protection, Protections};
use crate::view::{Mount, View, writable_trees};
use crate::{FileOperation, Fit, Reason, Request, Standing};

/// The file rules of one sandbox.
pub struct FileRules {
    view: View,
    grants: Vec<Grant>,
    deny: Vec<PathPattern>,
    deny_write: Vec<PathPattern>,
    labels: Vec<(String, Vec<PathPattern>)>,
    live: RwLock<Live>,
    /// The box's own files, and the links that lead to them, to a grant or to a label.
    frozen: Vec<PathBuf>,
    /// The paths that the next run will grant, which must not turn into links.
    granted: Vec<PathBuf>,
    /// The agent's. What is not granted of it would pass for scratch space, and work saved there would never arrive.
    workspace: Option<PathBuf>,
    read_only: bool,
    log_reads: bool,
    mediates_reads: bool,
    mediates_listings: bool,
    sees_exits: bool,
    protections: Protections,
    pub secrets: Option<Arc<UserSecrets>>,
    pub(crate) programs: Programs,
    /// The credential stores in its grants, as policy spells them.
    pub(crate) credential_reads: Vec<String>,
}

/// What follows from the policy, and can change while the sandbox runs.
#[derive(Clone)]
struct Live {
    /// Starts of paths that rules name. Scratch and system paths are decided only under these.
    watched: Vec<Vec<u8>>,
    writable: Vec<PathBuf>,
    uniform: bool,
}

impl FileRules {
    /// `program` is the sandbox's command, which it can always see.
    pub fn new(
        config: &Config,
        role: &Role,
        process: &Process,
        policy: &Policy,
        program: Option<&Traced>,
        committed: Arc<Committed>,
        annex: Option<Annex>,
    ) -> Self {
        let (view, grants) = View::new(config, role, process, policy, program, annex);
        let found = grants[process.grants.len()..].iter().filter(|_| config.dev.is_some());
        let settings =
            found.clone().flat_map(|grant| toolchains::SETTINGS.map(|name| grant.path.real.join(name)));
        let settings = settings.filter(|file| file.exists()).map(PathPattern::exactly);
        let deny: Vec<_> =
            process.deny.iter().cloned().chain(visible_secrets(config, &view)).chain(settings).collect();
        let overlaps =
            |mount: &Mount| within(&mount.path, &config.workspace) || within(&config.workspace, &mount.path);
        let secrets = (config.dev.is_some() && view.mounts.iter().any(overlaps)).then(|| {
            let granted =
                grants.iter().map(|grant| (grant.path.real.clone(), grant.right == Right::Write)).collect();
            UserSecrets::new(
                &config.workspace,
                found.map(|own| own.path.real.clone()).collect(),
                &config.private(),
                granted,
            )
            .into()
        });
        let varies = |operation: FileOperation| {
            let covered = |path: &Path| {
                view.sockets.iter().any(|socket| socket == path)
                    || grants.iter().any(|grant| grant.covers(operation, path))
            };
            !deny.is_empty()
                || policy.tells_apart(operation)
                || !view.mounts.iter().all(|mount| covered(&mount.path))
        };
        // What exists is covered by a mount; only mediation can hide what appears later.
        let hides_later = view.hidden.iter().any(|path| !path.exists());
        let reads_vary = varies(FileOperation::ReadContent)
            || hides_later
            || !config.labels.is_empty()
            || secrets.is_some();

        let all_grants = config.processes().flat_map(|process| &process.grants);
        let named: Vec<_> = all_grants.map(|grant| &grant.path).chain([&config.workspace_trace]).collect();
        let denials = config.processes().flat_map(|process| process.deny.iter().chain(&process.deny_write));
        let patterns = config.labels.iter().flat_map(|(_, globs)| globs).chain(denials);
        let links = config
            .own_files
            .iter()
            .chain(named.iter().copied())
            .flat_map(|path| &path.links)
            .chain(patterns.flat_map(|pattern| &pattern.links));
        let own_files = config.own_files.iter().map(|file| file.real.clone());
        let home = view.home.as_os_str().as_bytes();
        let watched = policy.watched_paths().filter(|prefix| !["/", "~", "~/"].contains(prefix));
        let watched = watched.map(|prefix| match prefix.strip_prefix('~') {
            Some(rest) => [home, rest.as_bytes()].concat(),
            None => prefix.into(),
        });
        let sees_all = config.log_reads || view.annex.is_some();
        let uniform =
            !reads_vary && process.deny_write.is_empty() && !policy.tells_apart(FileOperation::WriteContent);
        Self {
            live: Live { watched: watched.collect(), writable: writable_trees(config, policy), uniform }
                .into(),
            mediates_reads: sees_all || reads_vary,
            mediates_listings: sees_all || varies(FileOperation::Enumerate),
            sees_exits: policy.needs_exit_status(),
            frozen: own_files.chain(links.map(|link| link.path.clone())).collect(),
            granted: named.iter().map(|path| path.real.clone()).collect(),
            workspace: (*role == Role::Agent && !too_broad(&config.workspace, &view.home))
                .then(|| config.workspace.clone()),
            deny,
            deny_write: process.deny_write.clone(),
            labels: config.labels.clone(),
            read_only: config.read_only,
            log_reads: config.log_reads,
            programs: process.programs,
            credential_reads: if *role == Role::Agent {
                Vec::new()
            } else {
                process.credential_stores(&view.home).map(|store| spell(&store, &view.home)).collect()
            },
            protections: Protections::new(&view, &config.workspace, committed),
            secrets,
            view,
            grants,
        }
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    /// Takes on what it can of the same sandbox's rules under another policy.
    pub fn adapt(&self, fresh: &Self) -> Fit {
        let mut live = fresh.live.read().clone();
        // What has been writable may still hold what a sandbox wrote.
        live.writable.extend(
            self.live
                .read()
                .writable
                .iter()
                .filter(|tree| !live.writable.contains(tree))
                .cloned()
                .collect::<Vec<_>>(),
        );
        *self.live.write() = live;
        let is_shown = |mount: &Mount| {
            self.view.mount_of(&mount.path).is_some_and(|own| own.writable || !mount.writable)
        };
        if (fresh.mediates_reads && !self.mediates_reads)
            || (fresh.mediates_listings && !self.mediates_listings)
        {
            Fit::Paused("the policy now has a rule on reads, which this run does not mediate".into())
        } else if fresh.sees_exits && !self.sees_exits {
            Fit::Paused("the policy now looks at how programs end, which this run does not see".into())
        } else if let Some(mount) = fresh.view.mounts.iter().find(|mount| !is_shown(mount)) {
            Fit::RestartNeeded(format!("the policy now opens {}", spell(&mount.path, &self.view.home)))
        } else {
            Fit::Current
        }
    }

    /// Whether a rule depends on how launches end.
    pub fn sees_exits(&self) -> bool {
        self.sees_exits
    }

    pub fn protections(&self) -> &Protections {
        &self.protections
    }

    /// Whether no rule tells one file of a mount from another, so that an outdated path will do.
    pub fn is_uniform(&self) -> bool {
        self.live.read().uniform
    }

    /// Whether anything can tell one such operation from another, so that it must be stopped.
    pub fn mediates(&self, operation: FileOperation) -> bool {
        match operation {
            FileOperation::ReadContent => self.mediates_reads,
            FileOperation::Enumerate => self.mediates_listings,
            _ => true,
        }
    }

    /// `None` where the operation is not the policy's to decide: in scratch and the system runtime.
    pub fn request(&self, operation: FileOperation, path: &Path) -> Option<Request> {
        self.request_asking(
            operation,
            path,
            self.protections.against(operation, path).map(Protection::reason),
        )
    }

    /// As [`Self::request`], where the caller has found what a person must be asked, if anything.
    pub fn request_asking(
        &self,
        operation: FileOperation,
        path: &Path,
        question: Option<Reason>,
    ) -> Option<Request> {
        let request = self.mediates(operation).then(|| self.classify(operation, path)).flatten();
        let Some(question) = question else { return request };
        let in_scratch = || self.standing_on(operation, path, Standing::Granted("sandbox"));
        Some(request.unwrap_or_else(in_scratch).with_question(question))
    }

    /// The request for an operation that nobody is attempting, on a path that may not be visible at all.
    /// `on_host` says that the host's own is meant, and not a sandbox's scratch space.
    pub(crate) fn imagine(&self, operation: FileOperation, path: &Path, on_host: bool) -> Option<Request> {
        let is_own = self.view.is_scratch(path) && !on_host && !within(path, &self.view.home);
        let reason = match self.view.mount_of(path) {
            Some(_) => return self.request(operation, path).or_else(|| self.classify(operation, path)),
            None if is_own || within(path, "/dev") || (is_runtime(path) && !operation.changes()) => {
                return self.classify(operation, path);
            }
            None => self.why_not_lent(path),
        };
        Some(self.refusal(operation, path, reason))
    }

    /// Why the host's `path`, which has no grant, is out of reach.
    fn why_not_lent(&self, path: &Path) -> Reason {
        let shared = self.view.annex.is_some() && within(path, "/tmp") && !within(path, &self.view.home);
        match path {
            _ if is_runtime(path) || self.view.is_annexed(path) => {
                Reason::new("read_only", "The system's own files are read-only.")
            }
            _ if shared => Reason::new("invisible", "In Landlock mode /tmp is the host's. Use $TMPDIR."),
            _ => Reason::new(
                "invisible",
                "No grant covers this path, so the host's is not visible in the sandbox.",
            ),
        }
    }

    /// As [`Self::request`], apart from protected files, and whether or not such operations are stopped.
    pub(crate) fn classify(&self, operation: FileOperation, path: &Path) -> Option<Request> {
        if self.view.annex.is_some()
            && self.view.mount_of(path).is_none()
            && !self.view.lends(operation, path)
        {
            return Some(self.refusal(operation, path, self.why_not_lent(path)));
        }
        let usual = self.view.usual_path(path);
        let path = usual.as_deref().unwrap_or(path);
        let matches = |patterns: &[PathPattern]| patterns.iter().any(|p| p.matches(path));
        let labels: Vec<_> =
            self.labels.iter().filter(|(_, globs)| matches(globs)).map(|(name, _)| name.clone()).collect();
        let refused = |id, description: &'static str| Standing::Refused(Reason::new(id, description));
        let standing = match self.view.mount_of(path) {
            _ if matches(&self.deny) => refused("filesystem.deny", "The path is in `filesystem.deny`."),
            _ if operation.changes() && matches(&self.deny_write) => {
                refused("filesystem.deny_write", "The path is in `filesystem.deny_write`.")
            }
            None if operation.changes() && self.workspace.as_ref().is_some_and(|own| within(path, own)) => {
                refused(
                    "read_only",
                    "This part of the workspace is not granted. To change it, add it to `filesystem.write` in box.toml.",
                )
            }
            None if labels.is_empty() && !self.is_watched(path) => return None,
            None => Standing::Granted("sandbox"),
            Some(_) if self.view.hides(path) => refused(
                "hidden",
                "The box's own state is never visible, and a credential store only when a grant names it.",
            ),
            Some(_) if operation.changes() && self.read_only => refused(
                "workflow.read_only",
                "This step of the workflow is read-only. Put what you would have written in your answer.",
            ),
            Some(_) if operation.changes() && self.is_frozen(operation, path) => frozen(),
            Some(mount) if operation.changes() && !mount.writable => refused(
                "read_only",
                "The path is read-only here. To change it, add it to `filesystem.write` in box.toml.",
            ),
            Some(_) if self.grants.iter().any(|grant| grant.covers(operation, path)) => {
                Standing::Granted("grant")
            }
            Some(_) => Standing::Undecided,
        };
        let quiet = !operation.changes() && !self.log_reads && labels.is_empty();
        let request = Request::file(operation, spell(path, &self.view.home), labels);
        let question = self.secrets.as_ref().and_then(|secrets| secrets.question(operation, path));
        Some(question.into_iter().fold(Request { standing, quiet, ..request }, Request::with_question))
    }

    /// As [`Self::request`], for an entry that moves along with its directory and is no more protected
    /// than it was. It is raised only where its verdict or the history could depend on it.
    pub fn request_beneath(&self, operation: FileOperation, path: &Path, policy: &Policy) -> Option<Request> {
        let request = self.request_asking(operation, path, None)?;
        let labelled = request.input.is_labelled() || request.has_question();
        (labelled || !matches!(request.standing, Standing::Granted(_)) || policy.tells_apart(operation))
            .then_some(Request { quiet: !labelled, ..request })
    }

    /// Whether nothing at or below `path` can be the subject of a request.
    pub fn ignores_tree(&self, path: &Path) -> bool {
        let usual = self.view.usual_path(path);
        let path = usual.as_deref().unwrap_or(path);
        self.view.mount_of(path).is_none()
            && self.live.read().watched.is_empty()
            && !(self.labels.iter().flat_map(|(_, globs)| globs).chain(&self.deny).chain(&self.deny_write))
                .any(|pattern| pattern.may_match_within(path))
    }

    /// A request that is denied for `reason`, so that the refusal is recorded and explained.
    pub fn refusal(&self, operation: FileOperation, path: &Path, reason: Reason) -> Request {
        self.standing_on(operation, path, Standing::Refused(reason))
    }

    fn standing_on(&self, operation: FileOperation, path: &Path, standing: Standing) -> Request {
        Request::file(operation, spell(path, &self.view.home), Vec::new()).with_standing(standing)
    }

    fn is_watched(&self, path: &Path) -> bool {
        self.live.read().watched.iter().any(|prefix| path.as_os_str().as_bytes().starts_with(prefix))
    }

    fn is_frozen(&self, operation: FileOperation, path: &Path) -> bool {
        let leads_to = |paths: &[PathBuf]| paths.iter().any(|own| within(own, path));
        match operation {
            _ if self.frozen.iter().any(|own| within(path, own)) => true,
            FileOperation::Symlink => leads_to(&self.frozen) || leads_to(&self.granted),
            FileOperation::Rename => leads_to(&self.frozen),
            _ => false,
        }
    }

    /// The host paths of the box's own files, for recognising them under other names.
    pub fn frozen(&self) -> &[PathBuf] {
        &self.frozen
    }

    /// Whether some sandbox of this box could have written `path`.
    pub fn is_writable(&self, path: &Path) -> bool {
        self.view.is_scratch(path) || self.live.read().writable.iter().any(|tree| within(path, tree))
    }

    pub(crate) fn grants_exec(&self, path: &Path) -> bool {
        self.grants.iter().any(|grant| grant.right == Right::Exec && within(path, &grant.path.real))
    }

    pub(crate) fn denies(&self, path: &Path) -> bool {
        self.deny.iter().any(|pattern| pattern.matches(path))
    }
}

/// The files that secrets are read from, where this sandbox would see them.
fn visible_secrets<'a>(config: &'a Config, view: &'a View) -> impl Iterator<Item = PathPattern> + 'a {
    let files = config.sources().flat_map(|(source, _)| source.files()).map(resolve_existing);
    files
        .filter(|file| (is_system(file) || view.mount_of(file).is_some()) && !view.hides(file))
        .map(PathPattern::exactly)
}

/// Why the box's own files cannot be changed.
pub fn frozen_reason() -> Reason {
    Reason::new(
        "own_files",
        "The box's configuration and policy, and the paths that lead to them and to its grants, \
         can be changed only from outside.",
    )
}

fn frozen() -> Standing {
    Standing::Refused(frozen_reason())
}

impl Grant {
    fn covers(&self, operation: FileOperation, path: &Path) -> bool {
        self.right.covers(operation) && within(path, &self.path.real)
    }
}
