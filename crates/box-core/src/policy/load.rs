//! From a policy's text to validated rules.

use std::collections::HashMap;
use std::path::Path;

use cedar_policy::{ActionConstraint, SchemaFragment};
use dogwood_language::{LoweredPolicySet, ParsedPolicySet, Validator};
use miette::Diagnostic;

use serde_json::Value as Json;

use super::leaf::Leaf;
use super::schema::Declared;
use super::shape::Shape;
use super::{Policy, Rule, checks, outline, schema};
use crate::event::Action;
use crate::mcp::namespace_of;
use crate::source::Mistake;
use crate::{LoadError, Reason, SourceFile};

impl Policy {
    /// `labels` are the names in `[labels]`, and `servers` those of the MCP servers.
    pub fn load(
        file: &SourceFile,
        labels: Vec<String>,
        servers: &[&str],
        home: &Path,
    ) -> Result<Self, LoadError> {
        Self::load_checking(file, labels, servers, home, true)
    }

    /// Only the box's own rules can do without having their `types` checked at each start.
    pub(super) fn load_checking(
        file: &SourceFile,
        labels: Vec<String>,
        servers: &[&str],
        home: &Path,
        types: bool,
    ) -> Result<Self, LoadError> {
        let outline = outline::of(file)?;
        let offset_of = |index: usize| outline.rules.get(index).map_or(0, |span| span.start);
        // At the literal that it quotes, if it does.
        let place = |index: usize, mistake: Mistake| {
            let literal = mistake.cause.strip_prefix('"').and_then(|rest| rest.split('"').next());
            let within = literal
                .zip(outline.rules.get(index))
                .and_then(|(literal, span)| file.text[span.clone()].find(literal));
            mistake.at(file, offset_of(index) + within.unwrap_or(0))
        };
        let mut tools = Vec::new();
        for &(namespace, name, offset) in &outline.tools {
            let known: Vec<_> = servers.iter().map(|server| namespace_of(server)).collect();
            if !known.iter().any(|own| own == namespace) {
                let fix = format!("use one of: {}", [&["Box".to_owned()], &known[..]].concat().join(", "));
                return Err(file.error(
                    offset,
                    format!("`{namespace}` is neither the box nor an MCP server"),
                    fix,
                ));
            }
            tools.push((namespace.to_owned(), name.to_owned(), &Json::Null));
        }
        tools.sort_by(|a, b| (&a.0, &a.1).cmp(&(&b.0, &b.1)));
        tools.dedup();
        let lowered = if tools.is_empty() && types {
            validated(file, &labels, &[])
        } else {
            lower(file, &labels, &tools)
        }?;

        let mut policy = Self::of(lowered, labels).map_err(|rule| {
            file.error(offset_of(rule), "the rule is a template", "replace its `?` slots with entities")
        })?;
        let mut ids = HashMap::new();
        for (index, rule) in policy.rules.iter().enumerate() {
            let offset = offset_of(index);
            checks::rule(rule, home).map_err(|mistake| place(index, mistake))?;
            if rule.reason.id == crate::approvals::UNMATCHED {
                return Err(file.error(offset, "this id is the box's own", "choose another"));
            } else if let Some(first) = ids.insert(&rule.reason.id, offset) {
                let cause = format!("duplicate @id \"{}\", first at {}", rule.reason.id, file.place(first));
                return Err(file.error(offset, cause, "give each rule its own @id"));
            }
        }
        for leaf in &policy.leaves {
            checks::leaf(leaf, home)
                .and_then(|()| checks::outcomes(leaf, &policy.leaves))
                .map_err(|mistake| place(leaf.rule, mistake))?;
        }
        if !tools.is_empty() {
            let others =
                super::tools::only(file, &outline.rules, |rule| policy.tools_of(rule).next().is_none());
            validated(&others, &policy.labels, &[])?;
        }
        policy.source = Some((file.clone(), outline.rules));
        Ok(policy)
    }

    /// An error gives the index of a rule that is a template.
    pub(super) fn of(lowered: LoweredPolicySet, labels: Vec<String>) -> Result<Self, usize> {
        let rules = lowered.rules().map(|own| rule(&lowered, &own.cedar_policy_id).ok_or(own.rule_index));
        let rules: Vec<_> = rules.collect::<Result<_, _>>()?;
        let leaves = lowered.temporal_fields().map(|field| {
            let (rule, _) = dogwood_local_engine::parse_leaf_origin(&field.id)
                .expect("the pinned Dogwood names each block after its rule");
            Leaf::new(
                field,
                rule,
                rules[rule].shape.polarity(&field.id).map(|helps| helps != rules[rule].forbids()),
            )
        });
        let asking = rules.iter().filter(|rule| rule.asks()).flat_map(|rule| rule.actions.clone()).collect();
        Ok(Self {
            leaves: leaves.collect(),
            asking,
            rules,
            labels,
            lowered: Some(lowered),
            ..Self::default()
        })
    }
}

pub(super) fn validated(
    file: &SourceFile,
    labels: &[String],
    tools: &[Declared],
) -> Result<LoweredPolicySet, LoadError> {
    let lowered = lower(file, labels, tools)?;
    let error =
        Validator::new().validate(&lowered).validation_errors().next().map(|error| located(file, error));
    error.map_or(Ok(lowered), Err)
}

fn lower(file: &SourceFile, labels: &[String], tools: &[Declared]) -> Result<LoweredPolicySet, LoadError> {
    let located = |error: dogwood_language::Error| located(file, &error);
    let parsed = std::thread::scope(|scope| {
        // Cedar builds its lexers at first use, which takes as long as Dogwood's own parse.
        let _ = std::thread::Builder::new()
            .spawn_scoped(scope, || drop(SchemaFragment::from_cedarschema_str("entity A;")));
        ParsedPolicySet::parse(&file.text, &schema::service()?)
    });
    let parsed = parsed.map_err(located)?;
    let lowered = parsed.lower(&schema::actions(labels, tools).map_err(located)?).map_err(located)?;
    if lowered.provider_fields().next().is_some() {
        return Err(LoadError::about(
            file.path.display(),
            "a rule cannot be enforced: it calls an information provider",
            "decide on `context.input` and history alone",
        ));
    }
    Ok(lowered)
}

pub(super) fn located(file: &SourceFile, error: &dyn Diagnostic) -> LoadError {
    let offset = error.labels().and_then(|mut labels| labels.next()).map_or(0, |at| at.offset());
    let fix = error.help().map_or_else(
        || "correct the rule; docs/policy.md lists the syntax, actions and fields".to_owned(),
        |help| help.to_string(),
    );
    let cause = error.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    file.error(offset, cause, fix)
}

fn rule(lowered: &LoweredPolicySet, cedar_id: &str) -> Option<Rule> {
    let cedar = lowered.as_cedar().policy(&cedar_policy::PolicyId::new(cedar_id))?.clone();
    let json = cedar.to_json().ok()?;
    let named =
        |uid: &cedar_policy::EntityUid| Action::named(&uid.type_name().namespace(), uid.id().unescaped());
    let actions = match cedar.action_constraint() {
        // A rule on any action is about a tool only if it names that.
        ActionConstraint::Any => {
            let mentioned =
                cedar.entity_literals().into_iter().filter(|uid| uid.type_name().basename() == "Action");
            Action::ALL
                .into_iter()
                .chain(mentioned.filter_map(|uid| named(&uid)).filter(|own| own.is_tool()))
                .collect()
        }
        ActionConstraint::Eq(uid) => named(&uid).into_iter().collect(),
        ActionConstraint::In(uids) => uids.iter().filter_map(named).collect(),
    };
    let reason = Reason {
        id: super::annotation(&cedar, "id").unwrap_or(cedar_id).to_owned().into(),
        description: super::annotation(&cedar, "description").map(|text| text.to_owned().into()),
    };
    Some(Rule { shape: Shape::of_policy(&json), reason, actions, cedar, binds: false })
}
