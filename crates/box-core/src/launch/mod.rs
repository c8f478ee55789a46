//! Program launches, each decided under both `shell:exec` and `shell:spawn`.

mod vocabulary;

use std::path::{Path, PathBuf};

pub(crate) use self::vocabulary::is_standard_utility;
pub use self::vocabulary::{is_general_purpose, is_shell};
use crate::approvals::Answers;
use crate::config::Programs;
use crate::denial::Cause;
use crate::event::{Action, Fields, Value};
use crate::files::FileRules;
use crate::log::{Pending, Permitter, Turn};
use crate::paths::{is_system, spell};
use crate::{Actor, Denial, Outcome, Permit, Reason, Request, Standing};

/// A launch as the sandbox asked for it.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The base name of the path passed to `execve`.
    pub name: String,
    /// The true path of the program.
    pub path: PathBuf,
    /// Without `argv[0]`.
    pub args: Vec<String>,
    pub cwd: PathBuf,
    /// Whether a sandbox could have written the program, or a link on the way to it.
    pub writable: bool,
    pub lineage: Lineage,
    pub process: Option<Process>,
}

/// Who makes a launch, by the host's ids. It is recorded, and no rule sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Process {
    pub pid: i32,
    /// The nearest ancestor that has made a launch itself.
    pub parent: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lineage {
    /// The sandbox's own command.
    Command,
    /// It descends from a launch that a `shell:spawn` permit allowed.
    Descendant,
    Other,
}

#[must_use]
pub struct LaunchPermit {
    pub(crate) permits: [Permit; 2],
    /// Whether what this program launches is allowed too.
    pub covers_descendants: bool,
}

impl LaunchPermit {
    pub fn finish(self, outcome: Outcome) -> Result<(), Denial> {
        self.permits.into_iter().try_for_each(|permit| permit.finish(outcome))
    }

    /// For a program that started, when no rule depends on how it ends.
    pub fn release(self) {
        self.permits.into_iter().for_each(Permit::release);
    }
}

fn base_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl Launch {
    fn requests(&self, program: &str, rules: &FileRules) -> [Request; 2] {
        let home = &rules.view().home;
        let words = [program].into_iter().chain(self.args.iter().map(String::as_str));
        let command = words.collect::<Vec<_>>().join(" ");
        let mut input = Fields::new([
            ("command", Value::text(&command)),
            ("program", Value::text(program)),
            ("program_path", Value::text(spell(&self.path, home))),
            ("writable", Value::Bool(self.writable)),
            ("args", Value::Set(self.args.clone())),
            ("options", Value::Set(vocabulary::options(&self.args))),
            ("arg_count", Value::Int(self.args.len() as i64)),
            ("cwd", Value::text(spell(&self.cwd, home))),
        ]);
        if !rules.credential_reads.is_empty() {
            input.set("credential_reads", Value::Set(rules.credential_reads.clone()));
        }
        input.set_text("arg1", self.args.first());
        input.set_text("arg2", self.args.get(1));
        input.set_text("subcommand", vocabulary::subcommand(program, &self.args));
        [Action::ShellExec, Action::ShellSpawn].map(|action| Request {
            process: self.process,
            ..Request::new(action, command.clone(), input.clone())
        })
    }

    /// One of the system's own shells and utilities. A link named `cat` does not make it one.
    fn is_standard(&self) -> bool {
        is_system(&self.path)
            && (vocabulary::is_standard_utility(&base_name(&self.path))
                || (!self.writable && vocabulary::is_standard_utility(&self.name)))
    }

    fn standing(&self, rules: &FileRules) -> Standing {
        match self.lineage {
            _ if rules.denies(&self.path) => {
                Standing::Refused(Reason::new("filesystem.deny", "The program is in `filesystem.deny`."))
            }
            Lineage::Command => Standing::Granted("command"),
            _ if rules.programs == Programs::None && (self.writable || !rules.grants_exec(&self.path)) => {
                let why = "This tool can read a credential store, so it starts only the programs in its \
                           `filesystem.exec` list, and none that a sandbox could have written.";
                Standing::Refused(Reason::new("tool.exec", why))
            }
            Lineage::Descendant => Standing::Granted("descendant"),
            Lineage::Other if rules.programs == Programs::Any || rules.grants_exec(&self.path) => {
                Standing::Granted("grant")
            }
            Lineage::Other => Standing::Undecided,
        }
    }
}

impl Actor {
    /// Decides a launch. Forbids are also tried on its resolved name, and on the `interpreters`
    /// that the kernel will start for it.
    pub fn decide_launch(
        &self,
        launch: &Launch,
        interpreters: &[Launch],
        rules: &FileRules,
        answers: Option<&Answers>,
    ) -> Result<LaunchPermit, Denial> {
        let [exec, spawn] = launch.requests(&launch.name, rules);
        let mut aliases = Vec::new();
        for (index, program) in [launch].into_iter().chain(interpreters).enumerate() {
            let resolved = base_name(&program.path);
            if index > 0 {
                aliases.extend(program.requests(&program.name, rules));
            }
            if resolved != program.name {
                aliases.extend(program.requests(&resolved, rules));
            }
        }

        let (mut turn, spawn) =
            (self.turn(), spawn.with_standing(launch.standing(rules)).with_answers(answers));
        if answers.is_some() {
            let ([_, spawn], verdict, _) =
                turn.judge_launch(launch, [exec.clone(), spawn.clone()], aliases.clone(), true);
            turn.question(&spawn, &verdict).map_or(Ok(()), Err)?;
        }
        let ([exec, spawn], verdict, covers_descendants) =
            turn.judge_launch(launch, [exec, spawn], aliases, false);
        turn.question(&spawn, &verdict).map_or(Ok(()), Err)?;
        let settled = (turn.settle(exec, verdict.clone()), turn.settle(spawn, verdict));
        // A permit that is dropped takes the log's lock.
        drop(turn);
        Ok(LaunchPermit { permits: [settled.0?, settled.1?], covers_descendants })
    }
}

impl Turn<'_> {
    /// Also says whether what it launches is allowed too.
    fn judge_launch(
        &mut self,
        launch: &Launch,
        requests: [Request; 2],
        aliases: Vec<Request>,
        rehearsal: bool,
    ) -> ([Pending; 2], Result<Permitter, Cause>, bool) {
        let [exec, spawn] = requests.map(|request| self.submit(request, rehearsal));
        let aliases: Vec<_> = aliases.into_iter().map(|alias| self.probe(alias)).collect();
        let all = || [&spawn, &exec].into_iter().chain(&aliases);
        let refusals = all()
            .filter_map(|own| self.unasked(own).err())
            .filter(|cause| !matches!(cause, Cause::NoPermit { .. }));
        let (refusal, by_spawn) = (refusals.min_by_key(|cause| self.only_logs(cause)), self.unasked(&spawn));
        let covers_descendants = matches!(by_spawn, Ok(Permitter::Rule(_)));
        let verdict = match (refusal, by_spawn, self.unasked(&exec)) {
            (Some(cause), ..) => Err(cause),
            (None, Err(_), Ok(permitter)) if launch.is_standard() => Ok(permitter),
            (None, by_spawn, _) => by_spawn,
        };
        let verdict =
            self.with_questions(&spawn, verdict, &all().flat_map(Pending::asks).copied().collect::<Vec<_>>());
        ([exec, spawn], verdict, covers_descendants)
    }
}
