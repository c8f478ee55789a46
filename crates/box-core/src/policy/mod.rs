//! Dogwood policies: loading them, what they imply for a sandbox, and deciding with them.

mod checks;
#[cfg(test)]
mod corpus_tests;
mod engine;
mod formula;
mod join;
mod leaf;
mod lint;
mod load;
mod monitor;
mod occurrence;
#[cfg(test)]
mod oracle_tests;
mod outline;
mod past;
mod schema;
mod shape;
mod slice;
mod tally;
mod tools;
mod traffic;

use cedar_policy::Effect;
use dogwood_language::LoweredPolicySet;

pub(crate) use self::engine::{Engine, Frozen};
pub(crate) use self::join::Origin;
use self::leaf::Leaf;
use self::shape::Shape;
pub(crate) use self::slice::Matches;
pub use self::tools::schema_files;
pub use self::traffic::Sizing;
use crate::Reason;
use crate::event::{Action, Event, FileOperation, Kind};

/// The stack that a thread needs to load or evaluate the deepest policy that is accepted.
pub const STACK_BYTES: usize = 32 << 20;

/// For a thread that will load or evaluate a policy.
pub fn thread() -> std::thread::Builder {
    std::thread::Builder::new().stack_size(STACK_BYTES)
}

struct Rule {
    cedar: cedar_policy::Policy,
    reason: Reason,
    actions: Vec<Action>,
    shape: Shape,
    /// Whether it is a layer's, which `log_only` does not lift.
    binds: bool,
}

/// Cedar's own lookup starts a parser for the name each time.
fn annotation<'a>(rule: &'a cedar_policy::Policy, name: &str) -> Option<&'a str> {
    rule.annotations().find(|(own, _)| *own == name).map(|(_, value)| value)
}

impl Rule {
    fn forbids(&self) -> bool {
        self.cedar.effect() == Effect::Forbid
    }

    fn asks(&self) -> bool {
        annotation(&self.cedar, "ask").is_some()
    }

    fn may_match(&self, operation: FileOperation) -> bool {
        self.actions.contains(&operation.action())
            && self.shape.holds(|field| (field == "operation").then_some(operation.name())) != Some(false)
    }

    fn named_paths(&self) -> impl Iterator<Item = NamedPath<'_>> {
        let files = || self.actions.iter().filter(|action| action.is_file());
        let tests = if files().next().is_some() { self.shape.positive_tests("path") } else { vec![] };
        let changes = files().any(|&action| action != Action::FsRead);
        tests.into_iter().map(move |test| NamedPath {
            prefix: test.prefix(),
            exact: test.is_exact(),
            changes,
        })
    }
}

/// A path that a rule names by `==`, or by the literal prefix of a `like`.
pub(crate) struct NamedPath<'a> {
    pub prefix: &'a str,
    pub exact: bool,
    /// Whether the rule covers more than reading.
    pub changes: bool,
}

/// What becomes of a request that no rule covers.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Unmatched {
    #[default]
    Deny,
    AskAboutHosts,
    Ask,
}

/// A loaded policy. The default has no rules, so only grants permit anything.
#[derive(Default)]
pub struct Policy {
    rules: Vec<Rule>,
    /// The actions of the rules that ask.
    asking: Vec<Action>,
    leaves: Vec<Leaf>,
    labels: Vec<String>,
    lowered: Option<LoweredPolicySet>,
    /// Whether its denials are only recorded.
    pub log_only: bool,
    /// Whether what no rule covers is a question.
    pub(crate) unmatched: Unmatched,
    /// Its text, and where each rule is in that.
    source: Option<(crate::SourceFile, Vec<std::ops::Range<usize>>)>,
}

impl Policy {
    /// How far back any rule looks, in nanoseconds; `None` if none does.
    pub(crate) fn reach(&self) -> Option<i64> {
        self.leaves.iter().map(|leaf| leaf.reach).max()
    }

    pub fn reason_of(&self, id: &str) -> Option<&crate::Reason> {
        self.rules.iter().map(|rule| &rule.reason).find(|reason| reason.id == id)
    }

    /// Each rule's id, whether it forbids, its place and its text.
    pub fn written(&self) -> impl Iterator<Item = (&str, bool, String, &str)> {
        let spans =
            self.source.iter().flat_map(|(file, spans)| spans.iter().map(move |span| (file, span.clone())));
        self.rules.iter().zip(spans).filter(|(rule, _)| !rule.actions.is_empty()).map(
            |(rule, (file, span))| {
                (&*rule.reason.id, rule.forbids(), file.place(span.start), &file.text[span])
            },
        )
    }

    /// Where the rule with this id is written.
    pub(crate) fn origin(&self, id: &str) -> Option<String> {
        let (file, spans) = self.source.as_ref()?;
        Some(file.place(spans.get(self.rules.iter().position(|rule| rule.reason.id == id)?)?.start))
    }

    pub(crate) fn reason(&self, rule: usize) -> &Reason {
        &self.rules[rule].reason
    }

    pub(crate) fn is_for_a_human(&self, rule: usize) -> bool {
        annotation(&self.rules[rule].cedar, "ask") == Some("human")
    }

    pub(crate) fn binds(&self, rule: usize) -> bool {
        self.rules[rule].binds
    }

    /// Whether a request for this action could be a question. The actions that are decided together count as one.
    pub fn may_ask(&self, action: Action) -> bool {
        self.asks_unmatched(action) || self.asking.iter().any(|&own| own.family() == action.family())
    }

    pub(crate) fn asks_unmatched(&self, action: Action) -> bool {
        self.unmatched == Unmatched::Ask
            || (self.unmatched == Unmatched::AskAboutHosts && action.is_traffic())
    }

    /// Whether the history must keep this event.
    pub(crate) fn remembers(&self, event: &Event) -> bool {
        self.leaves.iter().any(|leaf| leaf.needs(event))
    }

    fn leaves_deciding(&self, action: Action) -> impl Iterator<Item = usize> {
        (0..self.leaves.len())
            .filter(move |&leaf| self.rules[self.leaves[leaf].rule].actions.contains(&action))
    }

    /// Whether the block's rule could match the request at all. If not, its value is never needed.
    fn consults(&self, leaf: &Leaf, request: &Event) -> bool {
        let rule = &self.rules[leaf.rule];
        rule.actions.contains(&request.action)
            && rule.shape.holds(|field| request.input.get(field)?.as_str()) != Some(false)
    }

    /// Whether the event is to be remembered, or is a request whose verdict depends on the past.
    pub(crate) fn involves_history(&self, event: &Event) -> bool {
        let decided = matches!(event.kind, Kind::Request | Kind::Probe);
        self.leaves.iter().any(|leaf| leaf.needs(event) || (decided && self.consults(leaf, event)))
    }

    /// Whether any event of this request could be remembered, or its verdict depend on the past.
    pub(crate) fn could_notice(&self, request: &Event) -> bool {
        let notices =
            |leaf: &Leaf| !leaf.selective || Kind::LOGGED.iter().any(|&kind| leaf.seeks(request, kind));
        self.leaves.iter().any(|leaf| notices(leaf) || self.consults(leaf, request))
    }

    pub fn has_history(&self) -> bool {
        !self.leaves.is_empty()
    }

    /// Whether history can change the verdict on this action.
    pub fn is_temporal(&self, action: Action) -> bool {
        self.leaves_deciding(action).next().is_some()
    }

    /// Whether others may have to wait for its outcome, since a block that decides such requests, or counts
    /// messages, looks for that.
    pub(crate) fn is_budgeted(&self, request: &Event) -> bool {
        let minds =
            |leaf: &Leaf| (leaf.counts && request.action.is_message()) || self.consults(leaf, request);
        self.leaves.iter().any(|leaf| leaf.awaits(request) && minds(leaf) && request.responds())
    }

    /// Whether it may have to wait for others. Two such requests at once could each be decided without the other.
    pub(crate) fn may_hold(&self, request: &Event) -> bool {
        let minds = |leaf: &Leaf| (leaf.counts && request.action.is_message()) || leaf.awaits(request);
        self.leaves.iter().any(|leaf| minds(leaf) && self.consults(leaf, request) && request.responds())
    }

    /// For an action that is under way: the blocks that its own events can have turned against it.
    /// The post that uses up a budget must not be cut off for doing so.
    pub(crate) fn swayed_by(&self, request: &Event) -> Frozen {
        let own = |leaf: &Leaf| Kind::LOGGED.iter().any(|&kind| leaf.seeks(request, kind));
        // One that looks for something else too can be turned by that.
        let only = |leaf: &Leaf| leaf.sought.iter().all(|sought| sought.action == Some(request.action));
        self.leaves
            .iter()
            .filter(|leaf| own(leaf) && only(leaf))
            .map(|leaf| (leaf.key.clone(), None))
            .collect()
    }

    /// Whether a rule looks at past events of this action in a way that `accept` accepts.
    fn seeks(&self, action: Action, accept: impl Fn(&leaf::Sought) -> bool) -> bool {
        let mut sought = self.leaves.iter().flat_map(|leaf| &leaf.sought);
        sought.any(|sought| sought.action == Some(action) && accept(sought))
    }

    /// Whether a rule could refuse, or remember, such an operation on a granted path.
    pub(crate) fn tells_apart(&self, operation: FileOperation) -> bool {
        self.rules.iter().any(|rule| rule.forbids() && rule.may_match(operation))
            || self.seeks(operation.action(), |sought| {
                sought.literal("input.operation").is_none_or(|name| name == operation.name())
            })
    }

    /// Whether a forbid matches the request whoever makes it and whatever the history.
    pub(crate) fn always_forbids(&self, request: &crate::Request) -> bool {
        let mut forbids = self
            .rules
            .iter()
            .filter(|rule| rule.forbids() && !rule.asks() && rule.actions.contains(&request.action));
        !self.log_only
            && forbids.any(|rule| rule.shape.holds(|field| request.input.get(field)?.as_str()) == Some(true))
    }

    /// Whether a rule depends on how launches end.
    pub(crate) fn needs_exit_status(&self) -> bool {
        [Action::ShellExec, Action::ShellSpawn]
            .into_iter()
            .any(|action| self.seeks(action, |sought| sought.kind == Kind::Response.name()))
    }

    pub(crate) fn permitted_paths(&self) -> impl Iterator<Item = NamedPath<'_>> {
        self.rules.iter().filter(|rule| !rule.forbids()).flat_map(Rule::named_paths)
    }

    /// The start of each path that a forbid names, or that a temporal block looks for.
    pub(crate) fn watched_paths(&self) -> impl Iterator<Item = &str> {
        let forbidden = self.rules.iter().filter(|rule| rule.forbids()).flat_map(Rule::named_paths);
        let sought = self.leaves.iter().flat_map(|leaf| &leaf.sought);
        let remembered = sought
            .filter(|sought| sought.action.is_some_and(Action::is_file))
            .filter_map(|sought| sought.literal("input.path"));
        forbidden.map(|path| path.prefix).chain(remembered).filter(|prefix| !prefix.is_empty())
    }
}
