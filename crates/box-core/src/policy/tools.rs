//! Rules on MCP tools, whose schemas are known only once their servers have started.
//!
//! Such a rule is lowered when the policy loads, so its history is kept from the start. It is validated
//! when its tool is listed, and until then no call to that tool can be made.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::shape::Read;
use super::{Matches, Policy, load, schema};
use crate::event::{Action, Event, Fraction};
use crate::mcp::{ToolAction, Type, namespace_of};
use crate::{LoadError, SourceFile};

/// The two files of `box policy generate-schema`: the actions, and the events.
pub fn schema_files(labels: &[String], servers: &BTreeMap<String, Vec<Json>>) -> [String; 2] {
    let mut tools = Vec::new();
    for (server, definitions) in servers {
        let named =
            definitions.iter().filter_map(|definition| Some((definition["name"].as_str()?, definition)));
        let unique: BTreeMap<_, _> = named.collect();
        tools.extend(
            unique
                .into_iter()
                .map(|(name, own)| (namespace_of(server), name.escape_debug().to_string(), own)),
        );
    }
    [schema::actions_text(labels, &tools), schema::EVENTS.into()]
}

impl Policy {
    /// The tools that a rule decides or looks for.
    pub(super) fn tools_of(&self, rule: usize) -> impl Iterator<Item = &'static ToolAction> {
        let sought = self.leaves.iter().filter(move |leaf| leaf.rule == rule).flat_map(|leaf| &leaf.sought);
        let actions =
            self.rules[rule].actions.iter().copied().chain(sought.filter_map(|sought| sought.action));
        actions.filter_map(|action| if let Action::Tool(tool) = action { Some(tool) } else { None })
    }

    /// Whether some rule is validated only once its tool is listed.
    pub(super) fn names_tools(&self) -> bool {
        (0..self.rules.len()).any(|rule| self.tools_of(rule).next().is_some())
    }

    fn tools_in(&self, server: &str) -> impl Iterator<Item = &'static ToolAction> {
        let namespace = namespace_of(server);
        (0..self.rules.len())
            .flat_map(|rule| self.tools_of(rule))
            .filter(move |tool| tool.namespace == namespace)
    }

    pub(crate) fn tool(&self, server: &str, name: &str) -> Option<&'static ToolAction> {
        self.tools_in(server).find(|tool| tool.name == name)
    }

    /// The names of a server's tools that have an action in some rule.
    pub fn tools_named(&self, server: &str) -> Vec<&'static str> {
        let mut names: Vec<_> = self.tools_in(server).map(|tool| tool.name.as_str()).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// Whether any rule could tell this server's tools apart.
    pub fn tells_tools_apart(&self, server: &str) -> bool {
        self.tools_in(server).next().is_some()
            || self.rules.iter().any(|rule| rule.actions.contains(&Action::McpCall) && rule.uses("tool"))
            || self.seeks(Action::McpCall, |sought| sought.paths.iter().any(|path| path == "input.tool"))
    }

    pub(crate) fn uses_argument(&self, action: Action, field: &str) -> bool {
        let decides = |rule: usize| self.rules[rule].actions.contains(&action);
        (0..self.rules.len()).any(|rule| decides(rule) && self.rules[rule].uses(field))
            || self
                .leaves
                .iter()
                .any(|leaf| decides(leaf.rule) && leaf.request_fields.iter().any(|own| own == field))
            || self.seeks(action, |sought| sought.members_of("input").any(|own| own == field))
    }

    /// Whether a rule looks into the results of some tool of this server.
    pub fn uses_results_of(&self, server: &str) -> bool {
        let looks = |tool| {
            self.seeks(Action::Tool(tool), |sought| sought.members_of("output.structured").next().is_some())
        };
        self.tools_in(server).any(looks)
    }

    pub(crate) fn uses_result(&self, action: Action, field: &str) -> bool {
        self.seeks(action, |sought| sought.members_of("output.structured").any(|own| own == field))
    }

    /// Validates the rules that name `tool`. One that also names a tool with no definition here has
    /// only its arguments' names checked.
    pub(crate) fn check_tool<'a>(
        &self,
        tool: &'static ToolAction,
        definition: &dyn Fn(&str) -> Option<&'a Json>,
    ) -> Result<(), LoadError> {
        let Some((file, spans)) = &self.source else { return Ok(()) };
        let defined =
            |other: &ToolAction| definition(&other.name).filter(|_| other.namespace == tool.namespace);
        let (action, input) = (Action::Tool(tool), defined(tool).map(|own| Type::of(&own["inputSchema"])));
        let (mut kept, mut tools) = (Vec::new(), Vec::new());
        for (index, rule) in self.rules.iter().enumerate() {
            if !self.tools_of(index).any(|own| own == tool) {
                continue;
            }
            // Cedar accepts `has` on any name, and the rule would then never match.
            let read = rule.shape.reads().into_iter().filter_map(|read| match read {
                Read::Field(name) if rule.actions == [action] => Some(name.as_str()),
                _ => None,
            });
            let sought = self.leaves.iter().filter(|leaf| leaf.rule == index).flat_map(|leaf| &leaf.sought);
            let mut names = read.chain(
                sought.filter(|own| own.action == Some(action)).flat_map(|own| own.members_of("input")),
            );
            if let Some(name) =
                names.find(|name| input.as_ref().is_some_and(|input| input.member(name).is_none()))
            {
                let cause = format!("the tool `{}` has no argument `{name}`", tool.name);
                return Err(file.error(spans[index].start, cause, "see `box policy generate-schema`"));
            }
            if let Some(own) =
                self.tools_of(index).map(|own| Some((own, defined(own)?))).collect::<Option<Vec<_>>>()
            {
                kept.push(index);
                tools.extend(
                    own.into_iter().map(|(own, json)| {
                        (own.namespace.clone(), own.name.escape_debug().to_string(), json)
                    }),
                );
            }
        }
        tools.sort_by(|a, b| a.1.cmp(&b.1));
        tools.dedup();
        load::validated(&only(file, spans, |rule| kept.contains(&rule)), &self.labels, &tools).map(drop)
    }

    /// Whether a request with these matches would be denied whatever the history, and whoever were asked.
    pub(crate) fn never_permits(&self, request: &Event, matches: &Matches, granted: bool) -> bool {
        let varies = |rule: usize| self.leaves.iter().any(|leaf| leaf.rule == rule);
        let could_permit = |index: usize| {
            let rule = &self.rules[index];
            !rule.forbids()
                && rule.could_decide(request, &[])
                && (varies(index) || !matches.forbids.is_empty())
        };
        let permitted = granted
            || self.asks_unmatched(request.action)
            || !matches.permits.is_empty()
            || (0..self.rules.len()).any(could_permit);
        !self.log_only && (matches.forbids.iter().any(|&rule| !varies(rule)) || !permitted)
    }
}

/// The file with the other rules blanked out, so that each place in it stays where it was.
pub(super) fn only(
    file: &SourceFile,
    spans: &[std::ops::Range<usize>],
    keep: impl Fn(usize) -> bool,
) -> SourceFile {
    let mut file = file.clone();
    let text = &mut file.text;
    for (_, span) in spans.iter().enumerate().filter(|(index, _)| !keep(*index)) {
        let blank: String =
            text[span.clone()].bytes().map(|byte| if byte == b'\n' { '\n' } else { ' ' }).collect();
        text.replace_range(span.clone(), &blank);
    }
    file
}

/// Cedar has no fractions. So that comparing one is exact, a rule's numbers are put in the same small units.
pub(super) fn in_small_units(expression: &mut Json) -> Result<(), &'static str> {
    let is_number = |operand: &Json| operand["Value"].is_i64();
    if let Some(number) = expression["Value"].as_i64() {
        expression["Value"] = number
            .checked_mul(Fraction::UNITS)
            .ok_or("a number is too large to compare with a fraction")?
            .into();
        return Ok(());
    }
    match expression {
        Json::Object(members) if members.get("*").is_some_and(|product| product.get("left").is_some()) => {
            // One factor stays a plain multiplier.
            let product = &mut members["*"];
            match (is_number(&product["left"]), is_number(&product["right"])) {
                (true, _) => in_small_units(&mut product["right"]),
                (_, true) => in_small_units(&mut product["left"]),
                _ => Err("two arguments cannot be multiplied when one has a fraction"),
            }
        }
        Json::Object(members) => members.values_mut().try_for_each(in_small_units),
        Json::Array(items) => items.iter_mut().try_for_each(in_small_units),
        _ => Ok(()),
    }
}
