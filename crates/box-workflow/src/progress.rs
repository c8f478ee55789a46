//! Which steps come next. It follows from the steps' results and their order alone, so replaying those resumes a run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::recipe::{AtLimit, Join, Kind, Node, Recipe, Repeat, Step};
use crate::template::{Name, Template};

const MAX_PROMPT: usize = 16 << 20;
const MAX_PATH: usize = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub why: String,
    /// The exit status that stands for it.
    pub status: u8,
}

impl Failure {
    /// One that is not a command's own.
    pub fn new(why: impl Into<String>) -> Self {
        Self { why: why.into(), status: 1 }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Completed(Rc<str>),
    Failed(Failure),
    Paused(String),
}

/// A step that should be running.
pub struct Ready<'a> {
    /// Its id, and its round in each `repeat` around it, as in `review#2`.
    pub label: &'a str,
    pub agent: &'a str,
    pub prompt: &'a str,
}

pub struct Progress<'a> {
    root: Cursor<'a>,
    values: Values,
}

/// What names stand for.
struct Values {
    workspace: PathBuf,
    known: BTreeMap<Name, Rc<str>>,
}

/// A node that has been reached.
struct Cursor<'a> {
    node: &'a Node,
    label: String,
    /// The output of what came before it.
    previous: Rc<str>,
    state: State<'a>,
    outcome: Option<Outcome>,
}

enum State<'a> {
    Step { step: &'a Step, prompt: String },
    Sequence(Sequence<'a>),
    Parallel(Vec<Cursor<'a>>, Join),
}

struct Sequence<'a> {
    steps: &'a [Node],
    repeat: Option<&'a Repeat>,
    index: usize,
    round: u32,
    last_round: u32,
    current: Box<Cursor<'a>>,
}

impl<'a> Progress<'a> {
    /// A relative artifact is in `workspace`.
    pub fn new(recipe: &'a Recipe, inputs: &BTreeMap<String, String>, workspace: &Path) -> Self {
        let known = inputs.iter().map(|(name, value)| (Name::Input(name.clone()), value.as_str().into()));
        let mut values = Values { workspace: workspace.into(), known: known.collect() };
        let mut root = Cursor::enter(&recipe.root, "", "".into(), &mut values);
        root.settle(&mut values);
        Self { root, values }
    }

    /// A step that is running and is not among these has lost its purpose.
    pub fn ready(&self) -> Vec<Ready<'_>> {
        self.root.ready()
    }

    /// `None` while any step is ready.
    pub fn outcome(&self) -> Option<&Outcome> {
        self.root.outcome.as_ref()
    }

    /// A step that nothing waits for any more is passed over.
    pub fn finish(&mut self, label: &str, result: Result<&str, &Failure>) {
        let Some(cursor) = self.root.find(label) else { return };
        let outcome = match result {
            Ok(output) => Outcome::Completed(output.into()),
            Err(Failure { why, status }) => {
                Outcome::Failed(Failure { why: format!("{label} failed: {why}"), status: *status })
            }
        };
        cursor.conclude(outcome, &mut self.values);
        self.root.settle(&mut self.values);
    }

    /// If it has failed or paused, tries the steps that failed again, and gives a `repeat` as many rounds again.
    pub fn resume(&mut self) {
        if self.root.outcome.is_some() {
            self.root.retry(&mut self.values);
            self.root.settle(&mut self.values);
        }
    }
}

impl Values {
    fn fill(&self, template: &Template, previous: &str, limit: usize) -> Option<String> {
        template.fill(limit, |name| match name {
            Name::Previous => previous,
            _ => self.known.get(name).map_or("", |value| value),
        })
    }

    /// Declares the step's artifacts, and returns its prompt. An artifact is only a path: whichever step opens it
    /// does so in its own sandbox, under the policy.
    fn prepare(&mut self, step: &Step, previous: &str) -> Result<String, &'static str> {
        for (name, path) in &step.artifacts {
            let path =
                self.fill(path, previous, MAX_PATH).ok_or("an artifact's path is longer than 4,096 bytes")?;
            self.known
                .insert(Name::Artifact(name.clone()), self.workspace.join(path).to_string_lossy().into());
        }
        self.fill(&step.prompt, previous, MAX_PROMPT).ok_or("its prompt is larger than the limit of 16 MiB")
    }
}

/// The end of the labels in one round of a sequence whose own label ends in `outer`.
fn rounds(outer: &str, repeat: Option<&Repeat>, round: u32) -> String {
    repeat.map_or(outer.into(), |_| format!("{outer}#{round}"))
}

impl<'a> Cursor<'a> {
    fn enter(node: &'a Node, outer: &str, previous: Rc<str>, values: &mut Values) -> Self {
        let (label, mut outcome) = (format!("{}{outer}", node.id), None);
        let state = match &node.kind {
            Kind::Step(step) => {
                let prompt = values.prepare(step, &previous).unwrap_or_else(|why| {
                    outcome = Some(Outcome::Failed(Failure::new(format!("{label} cannot start: {why}"))));
                    String::new()
                });
                State::Step { step, prompt }
            }
            Kind::Sequence(steps, repeat) => {
                let repeat = repeat.as_ref();
                let current =
                    Self::enter(&steps[0], &rounds(outer, repeat, 1), previous.clone(), values).into();
                let last_round = repeat.map_or(1, |repeat| repeat.rounds);
                State::Sequence(Sequence { steps, repeat, index: 0, round: 1, last_round, current })
            }
            Kind::Parallel(branches, join) => {
                let enter = |branch| Self::enter(branch, outer, previous.clone(), values);
                State::Parallel(branches.iter().map(enter).collect(), *join)
            }
        };
        Self { node, label, previous, state, outcome }
    }

    fn ready(&self) -> Vec<Ready<'_>> {
        match &self.state {
            _ if self.outcome.is_some() => Vec::new(),
            State::Step { step, prompt } => vec![Ready { label: &self.label, agent: &step.agent, prompt }],
            State::Sequence(sequence) => sequence.current.ready(),
            State::Parallel(branches, _) => branches.iter().flat_map(Self::ready).collect(),
        }
    }

    fn find(&mut self, label: &str) -> Option<&mut Self> {
        if self.label == label {
            return Some(self);
        }
        match &mut self.state {
            State::Step { .. } => None,
            State::Sequence(sequence) => sequence.current.find(label),
            State::Parallel(branches, _) => branches.iter_mut().find_map(|branch| branch.find(label)),
        }
    }

    fn output(&self) -> Option<&Rc<str>> {
        match &self.outcome {
            Some(Outcome::Completed(output)) => Some(output),
            _ => None,
        }
    }

    fn conclude(&mut self, outcome: Outcome, values: &mut Values) {
        self.outcome = Some(outcome);
        values.known.insert(Name::Output(self.node.id.clone()), self.output().cloned().unwrap_or_default());
    }

    /// Moves on as far as it can without another step's result.
    fn settle(&mut self, values: &mut Values) {
        let outcome = match &mut self.state {
            _ if self.outcome.is_some() => None,
            State::Step { .. } => None,
            State::Sequence(sequence) => {
                sequence.settle(&self.label, &self.label[self.node.id.len()..], values)
            }
            State::Parallel(branches, join) => {
                branches.iter_mut().for_each(|branch| branch.settle(values));
                joined(branches, *join)
            }
        };
        outcome.into_iter().for_each(|outcome| self.conclude(outcome, values));
    }

    fn retry(&mut self, values: &mut Values) {
        if self.output().is_some() {
            return;
        }
        let had_stopped = self.outcome.take().is_some();
        match &mut self.state {
            State::Step { .. } => {
                *self =
                    Self::enter(self.node, &self.label[self.node.id.len()..], self.previous.clone(), values);
            }
            State::Sequence(Sequence { repeat: Some(repeat), last_round, current, .. })
                if had_stopped && current.output().is_some() =>
            {
                *last_round += repeat.rounds;
            }
            State::Sequence(sequence) => sequence.current.retry(values),
            State::Parallel(branches, _) => branches.iter_mut().for_each(|branch| branch.retry(values)),
        }
    }
}

impl Sequence<'_> {
    fn settle(&mut self, label: &str, outer: &str, values: &mut Values) -> Option<Outcome> {
        loop {
            self.current.settle(values);
            let Some(output) = self.current.output().cloned() else { return self.current.outcome.clone() };
            if self.index + 1 < self.steps.len() {
                self.index += 1;
            } else if let Some(outcome) = self.after_round(label, &output) {
                return Some(outcome);
            } else {
                (self.index, self.round) = (0, self.round + 1);
            }
            let rounds = rounds(outer, self.repeat, self.round);
            *self.current = Cursor::enter(&self.steps[self.index], &rounds, output, values);
        }
    }

    /// `None` if there is another.
    fn after_round(&self, label: &str, output: &Rc<str>) -> Option<Outcome> {
        let is_unmet = |repeat: &&Repeat| repeat.until.as_ref().is_none_or(|text| !output.contains(text));
        let why = || format!("{label} has reached its `maxIterations`");
        match self.repeat.filter(is_unmet).map(|repeat| repeat.at_limit) {
            Some(_) if self.round < self.last_round => None,
            Some(AtLimit::Abort) => Some(Outcome::Failed(Failure::new(why()))),
            Some(AtLimit::Pause) => Some(Outcome::Paused(why())),
            Some(AtLimit::Continue) | None => Some(Outcome::Completed(output.clone())),
        }
    }
}

fn joined(branches: &[Cursor], join: Join) -> Option<Outcome> {
    let first = |is_wanted: fn(&Outcome) -> bool| {
        branches.iter().filter_map(|branch| branch.outcome.as_ref()).find(|own| is_wanted(own)).cloned()
    };
    let failed = first(|own| matches!(own, Outcome::Failed(_)));
    let decisive = match join {
        Join::All => failed.clone(),
        Join::Any => first(|own| matches!(own, Outcome::Completed(_))),
        Join::AllSettled => None,
    };
    if decisive.is_some() || branches.iter().any(|branch| branch.outcome.is_none()) {
        return decisive;
    }
    first(|own| matches!(own, Outcome::Paused(_))).or(failed.filter(|_| join == Join::Any)).or_else(|| {
        let outputs: Vec<&str> = branches.iter().filter_map(Cursor::output).map(|own| &**own).collect();
        Some(Outcome::Completed(outputs.join("\n\n").into()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recipe::tests::{group, recipe, step};

    /// Gives each `label=output`, `label!` (a failure) or `resume` in turn, and says what is then ready, or the outcome.
    fn play(nodes: &[String], events: &str) -> String {
        let recipe = recipe(nodes).unwrap();
        let mut progress =
            Progress::new(&recipe, &[("task".into(), "{{task}}".into())].into(), Path::new("/w"));
        for event in events.split_whitespace() {
            match (event.split_once('='), event.strip_suffix('!')) {
                (Some((label, output)), _) => progress.finish(label, Ok(output)),
                (_, Some(label)) => progress.finish(label, Err(&Failure::new("no"))),
                _ => progress.resume(),
            }
        }
        let ready: Vec<_> =
            progress.ready().iter().map(|own| format!("{}({})", own.label, own.prompt)).collect();
        assert_eq!(ready.is_empty(), progress.outcome().is_some());
        match progress.outcome() {
            None => ready.join(" "),
            Some(Outcome::Completed(output)) => format!("completed: {output}"),
            Some(Outcome::Failed(failure)) => failure.why.clone(),
            Some(Outcome::Paused(why)) => format!("paused: {why}"),
        }
    }

    #[track_caller]
    fn assert_plays(nodes: &[String], cases: &[(&str, &str)]) {
        cases
            .iter()
            .for_each(|(events, expected)| assert_eq!(play(nodes, events), *expected, "after {events:?}"));
    }

    #[test]
    fn a_workflow_sequence_passes_text_on_and_stops_at_a_failure() {
        let first =
            "{type: step, id: a, agent: x, prompt: '{{task}}', artifacts: {plan: 'p/{{task}}'}}".into();
        let inner = [step("b", "{{previous.output}} {{artifacts.plan}}"), step("c", "{{a.output}}")];
        assert_plays(
            &[first, group("sequence", "s", "", &inner), step("d", "{{s.output}}")],
            &[
                ("", "a({{task}})"),
                ("a={{task}}1", "b({{task}}1 /w/p/{{task}})"),
                ("a=1 b=2 c=3", "d(3)"),
                ("a=1 b=2 c=3 d=4 resume", "completed: 4"),
                ("a=1 b=2 c!", "c failed: no"),
                ("a=1 b=2 c! resume", "c(1)"),
            ],
        );
    }

    #[test]
    fn a_workflow_repeats_until_a_rounds_last_output_has_the_text() {
        let nodes = |keys: &str| {
            let keys = format!("maxIterations: 2, stopCondition: {{containsText: OK}}, {keys}");
            [group("repeat", "r", &keys, &[step("a", "{{b.output}}"), step("b", "")])]
        };
        let spent = "a#1=OK b#1=x a#2=y b#2=z";
        assert_plays(
            &nodes(""),
            &[
                ("", "a#1()"),
                ("a#1=OK b#1=x", "a#2(x)"),
                ("a#1=x b#1=OK!", "completed: OK!"),
                (spent, "r has reached its `maxIterations`"),
            ],
        );
        assert_eq!(play(&nodes("onMaxIterations: continue"), spent), "completed: z");
        let pausing = nodes("onMaxIterations: pause");
        assert_eq!(play(&pausing, spent), "paused: r has reached its `maxIterations`");
        assert_eq!(play(&pausing, &format!("{spent} resume a#3=x b#3=y")), "a#4(y)");
    }

    #[test]
    fn a_workflow_joins_branches_by_its_policy() {
        let nodes = |policy| {
            let branches = [step("a", ""), step("b", ""), step("c", "")];
            [
                group("parallel", "p", &format!("joinPolicy: {policy}"), &branches),
                step("d", "{{previous.output}}|{{b.output}}"),
            ]
        };
        let all =
            [("c=3 a=1 b=2", "d(1\n\n2\n\n3|2)"), ("a=1 b!", "b failed: no"), ("a=1 b! resume", "b() c()")];
        assert_plays(&nodes("all"), &all);
        assert_plays(&nodes("all"), &[("b! c=3 resume", "a() b()")]);
        assert_plays(
            &nodes("allSettled"),
            &[("b! a=1 resume", "c()"), ("b! a=1 c=3 d! resume", "d(1\n\n3|)")],
        );
        let any = [
            ("a!", "b() c()"),
            ("a! c=3 b=2", "d(3|)"),
            ("c! b! a!", "a failed: no"),
            ("c! b! a! resume", "a() b() c()"),
        ];
        assert_plays(&nodes("any"), &any);
    }

    #[test]
    fn a_workflow_prompt_cannot_grow_without_limit() {
        let nodes = [step("a", ""), step("b", &"{{a.output}}".repeat(1000))];
        let played = play(&nodes, &format!("a={} resume", "x".repeat(20_000)));
        assert_eq!(played, "b cannot start: its prompt is larger than the limit of 16 MiB");
    }
}
