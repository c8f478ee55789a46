//! Our decision loop against Dogwood's reference interpreter, on the corpus that Dogwood ships.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use cedar_policy::{ActionConstraint, Entities, Entity, EntityUid};
use dogwood_language::corpus::{self, CorpusTrace};
use dogwood_language::{
    self as dogwood, Authorizer, LoweredPolicySet, PolicySchema, ServiceSchema, UNPINNED_EVENT_SCHEMA,
    Validator,
};

use super::occurrence::{Occurrence, Surroundings};
use super::slice::{entity, expression};
use super::{Engine, Policy, outline};
use crate::SourceFile;
use crate::clock::SECOND;
use crate::event::{Action, Event, Fields, Kind, Value};

struct Case {
    name: String,
    policy: String,
    schema: String,
    events: Option<String>,
    macros: Option<String>,
    traces: Vec<CorpusTrace>,
}

impl Case {
    /// `None` if Dogwood refuses it.
    fn lower(&self) -> Option<LoweredPolicySet> {
        let service = ServiceSchema::builder()
            .event_schema_str(self.events.as_deref().unwrap_or(UNPINNED_EVENT_SCHEMA));
        let service =
            self.macros.iter().fold(service, |service, macros| service.macros_str(macros)).build().ok()?;
        LoweredPolicySet::from_str(
            &self.policy,
            &service,
            &PolicySchema::from_cedarschema_str(&self.schema).ok()?,
        )
        .ok()
    }
}

/// A box has four kinds of event, and one case calls its own otherwise.
fn renamed(text: &str) -> String {
    text.replace("::attempt", "::request").replace("::outcome", "::response")
}

fn cases() -> (Vec<Case>, Vec<Case>) {
    let case = |name, policy: String, schema, events: Option<String>, macros, traces| Case {
        name,
        policy: renamed(&policy),
        schema,
        events: events.as_deref().map(renamed),
        macros,
        traces,
    };
    let (rejected, temporal): (Vec<_>, Vec<_>) =
        corpus::temporal_cases().into_iter().partition(|own| own.is_parse_rejected());
    let [rejected, temporal] = [rejected, temporal].map(|cases| {
        cases
            .into_iter()
            .map(|own| case(own.name, own.policy_src, own.schema_src, own.event_schema_src, None, own.traces))
    });
    let macros = corpus::macro_cases().into_iter().map(|own| {
        case(own.name, own.policy_src, own.schema_src, own.event_schema_src, own.macros_src, own.traces)
    });
    let mixed = corpus::mixed_cases()
        .into_iter()
        .map(|own| case(own.name, own.policy_src, own.schema_src, own.event_schema_src, None, own.traces));
    (temporal.chain(macros).chain(mixed).collect(), rejected.collect())
}

/// Equal just when Dogwood finds them equal.
fn value(theirs: &dogwood::Value) -> Value {
    match theirs {
        dogwood::Value::Bool(own) => Value::Bool(*own),
        dogwood::Value::Int(own) => Value::Int(*own),
        dogwood::Value::String(own) => Value::text(own),
        dogwood::Value::Array(items) => Value::List(items.iter().map(value).collect()),
        dogwood::Value::Object(members) => {
            Value::Record(members.iter().map(|(name, own)| (name.clone(), value(own))).collect())
        }
        dogwood::Value::Decimal(own) => Value::Set(vec![format!("{:?}", own.parse::<f64>())]),
        other => Value::Set(vec![format!("{other:?}")]),
    }
}

/// A box's events have no nulls. Dogwood gives Cedar an empty string for one.
fn for_cedar(theirs: &dogwood::Value) -> dogwood::Value {
    match theirs {
        dogwood::Value::Null => dogwood::Value::String(String::new()),
        dogwood::Value::Array(items) => dogwood::Value::Array(items.iter().map(for_cedar).collect()),
        dogwood::Value::Object(members) => {
            dogwood::Value::Object(members.iter().map(|(name, own)| (name.clone(), for_cedar(own))).collect())
        }
        other => other.clone(),
    }
}

fn action(uid: &EntityUid) -> Action {
    Action::named(&uid.type_name().namespace(), uid.id().unescaped()).unwrap()
}

struct Foreign {
    event: Event,
    theirs: dogwood::Event,
    surroundings: Option<Surroundings>,
}

impl Foreign {
    fn new(theirs: &dogwood::Event, place: usize, lowered: &LoweredPolicySet) -> Self {
        let kind = Kind::LOGGED.into_iter().find(|kind| kind.name() == theirs.kind()).unwrap();
        let action =
            Action::named(&theirs.namespace().split_last().unwrap().1.join("::"), theirs.action()).unwrap();
        let input = theirs
            .request_context_path(&["input".into()])
            .map(|input| Fields::of(value(input)))
            .unwrap_or_default();
        // Its output is reached through `logged`, and must not look like a reply that was never seen.
        let output = Fields::new([("reply", Value::Bool(true))]);
        let event =
            Event { time: theirs.timestamp() * SECOND, kind, action, request: place as i64, input, output };
        let describe = |uid: &str| {
            let attributes: HashMap<_, _> = theirs
                .entity_attributes(uid)
                .filter(|(_, own)| **own != dogwood::Value::Null)
                .map(|(name, own)| (name.into(), expression(for_cedar(own))))
                .collect();
            let parent = |own: &dogwood::Value| {
                if let dogwood::Value::Entity { ty, id } = own { Some(entity(ty, id)) } else { None }
            };
            let parents: HashSet<_> = theirs.entity_parents(uid).iter().filter_map(parent).collect();
            Entity::new(uid.parse().unwrap(), attributes, parents).unwrap()
        };
        let context: Vec<_> =
            theirs.request_context_groups().map(|(name, own)| (name.to_owned(), for_cedar(own))).collect();
        let others: Vec<_> = context.iter().filter(|(name, _)| name != "input").collect();
        let facts: BTreeMap<_, _> = theirs
            .entity_uids()
            .map(|uid| (uid, (Vec::from_iter(theirs.entity_attributes(uid)), theirs.entity_parents(uid))))
            .collect();
        let key = Value::text(crate::text::sha256_hex(
            format!("{:?}", (theirs.principal_uid(), theirs.resource_uid(), others, facts)).as_bytes(),
        ));
        let entities = lowered
            .cedar_schema()
            .action_entities()
            .unwrap()
            .into_iter()
            .chain(theirs.entity_uids().map(describe));
        let surroundings =
            theirs.principal_uid().zip(theirs.resource_uid()).filter(|_| kind == Kind::Request).map(
                |(principal, resource)| Surroundings {
                    key,
                    principal: principal.parse().unwrap(),
                    resource: resource.parse().unwrap(),
                    context,
                    entities: Entities::from_entities(entities, None).unwrap(),
                },
            );
        Self { theirs: theirs.clone().into_builder().timestamp(event.time).build(), event, surroundings }
    }
}

fn path(text: &str) -> Vec<String> {
    text.split('.').map(String::from).collect()
}

impl Occurrence for Foreign {
    fn event(&self) -> &Event {
        &self.event
    }

    fn logged(&self, text: &str) -> Option<Cow<'_, Value>> {
        self.theirs.field_path(&path(text)).map(value).map(Cow::Owned)
    }

    fn context(&self, text: &str) -> Option<Cow<'_, Value>> {
        self.theirs.request_context_path(&path(text)).map(value).map(Cow::Owned)
    }

    fn for_dogwood(&self, _: &[String]) -> dogwood::Event {
        self.theirs.clone()
    }

    fn surroundings(&self) -> Option<&Surroundings> {
        self.surroundings.as_ref()
    }
}

/// A box's actions are known beforehand and have no groups. These come from the case's schema.
fn policy(lowered: LoweredPolicySet) -> Policy {
    let actions = lowered.cedar_schema().action_entities().unwrap();
    let mut policy = Policy::of(lowered, Vec::new()).unwrap();
    for rule in &mut policy.rules {
        let covers = |uid: &EntityUid| match rule.cedar.action_constraint() {
            ActionConstraint::Any => true,
            ActionConstraint::Eq(own) => own == *uid,
            ActionConstraint::In(groups) => {
                groups.iter().any(|group| group == uid || actions.is_ancestor_of(group, uid))
            }
        };
        rule.actions = actions.iter().map(Entity::uid).filter(covers).map(|uid| action(&uid)).collect();
    }
    policy
}

#[test]
fn verdicts_and_determining_rules_match_on_the_whole_corpus() {
    let (mut traces, mut verdicts, mut forms, mut providers, mut mismatches) =
        (0, [0; 2], [0; 2], 0, Vec::new());
    for case in cases().0 {
        let Some(lowered) = case.lower().filter(|lowered| lowered.provider_fields().next().is_none()) else {
            // A box refuses these when it loads.
            providers += 1;
            continue;
        };
        let policy = Arc::new(policy(lowered));
        let file = SourceFile::new("policy.dw".into(), case.policy.clone());
        assert_eq!(outline::of(&file).unwrap().rules.len(), policy.rules.len(), "{}", case.name);
        policy.leaves.iter().for_each(|leaf| forms[usize::from(leaf.formula.is_some())] += 1);
        for trace in &case.traces {
            let (mut oracle, mut engine) =
                (Authorizer::new(case.lower().unwrap()), Engine::new(policy.clone()).unwrap());
            for (place, event) in dogwood::parse_trace(&renamed(&trace.trace_log)).unwrap().iter().enumerate()
            {
                let foreign = Foreign::new(event, place, policy.lowered.as_ref().unwrap());
                let Some(theirs) = oracle.is_authorized(event) else {
                    engine.observe(&foreign);
                    continue;
                };
                let ours = engine.evaluate(&foreign, false, &mut Vec::new());
                let ours =
                    ours.map(|own| (!own.permits.is_empty(), [&own.permits[..], &own.forbids].concat())).ok();
                let mut determining: Vec<_> =
                    theirs.diagnostics().reason().map(|rule| rule.rule_index).collect();
                determining.sort_unstable();
                // Where Dogwood goes on after an error, a box denies.
                let agrees = match theirs.diagnostics().errors().next() {
                    Some(_) => ours.as_ref().is_none_or(|(permitted, _)| !permitted),
                    None => ours == Some((theirs.allowed(), determining)),
                };
                mismatches.extend(
                    (!agrees)
                        .then(|| format!("{} {} {place}: {ours:?} for {theirs:?}", case.name, trace.index)),
                );
                verdicts[usize::from(theirs.allowed())] += 1;
            }
            traces += 1;
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
    assert!(
        traces > 1200 && providers == 10 && verdicts.iter().chain(&forms).all(|&count| count > 200),
        "{traces} {providers} {verdicts:?} {forms:?}"
    );
}

#[test]
fn what_the_corpus_rejects_is_refused() {
    let rejected = cases().1;
    assert!(rejected.len() > 250);
    for case in rejected {
        let valid = outline::of(&SourceFile::new("policy.dw".into(), case.policy.clone())).is_ok()
            && case.lower().is_some_and(|lowered| Validator::new().validate(&lowered).validation_passed());
        assert!(!valid, "{}", case.name);
    }
}
