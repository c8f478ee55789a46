//! The rules of one action, evaluated by Cedar and remembered by what they can observe.

use std::collections::HashMap;
use std::sync::Arc;

use cedar_policy::{
    Authorizer, Context, Effect, Entities, EntityId, EntityUid, PolicySet, Request, RestrictedExpression,
};
use dogwood_language::Value as DogwoodValue;

use super::occurrence::Occurrence;
use super::shape::{Read, Test};
use super::{Policy, schema};
use crate::event::{Action, Value};

const MAX_REMEMBERED: usize = 4096;
const MAX_REMEMBERED_BYTES: usize = 1024;

/// The rules that determine a verdict, by index: the forbids that match, or else the permits.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Matches {
    pub permits: Vec<usize>,
    pub forbids: Vec<usize>,
    /// The `@ask` rules that match, which are not among those.
    pub asks: Vec<usize>,
}

/// All that the rules of an action can tell about a request.
#[derive(Default, PartialEq, Eq, Hash)]
struct Observed {
    truths: Vec<Option<bool>>,
    values: Vec<Option<Value>>,
}

pub(super) struct Slice {
    pub action: Action,
    /// The rules that decide, and those that ask.
    policies: [PolicySet; 2],
    /// Indices of the policy's temporal blocks that these rules use.
    pub leaves: Vec<usize>,
    tests: Vec<Test>,
    /// `None` when a rule uses the input as a whole.
    fields: Option<Vec<String>>,
    remembered: HashMap<Observed, Arc<Matches>>,
    scope: Option<[EntityUid; 3]>,
}

impl Slice {
    pub fn new(action: Action, policy: &Policy) -> Self {
        let (rules, leaves) = (&policy.rules, policy.leaves_deciding(action).collect());
        let mut policies = [PolicySet::new(), PolicySet::new()];
        let mut tests = Vec::new();
        let mut fields = Some(Vec::new());
        for rule in rules.iter().filter(|rule| rule.actions.contains(&action)) {
            policies[usize::from(rule.asks())]
                .add(rule.cedar.clone())
                .expect("the rules came from one set of static rules");
            rule.shape.tests(true, &mut |test, _| {
                if !tests.contains(test) {
                    tests.push(test.clone());
                }
            });
            for read in rule.shape.reads() {
                match (read, &mut fields) {
                    (Read::Field(name), Some(all)) if !all.contains(name) => all.push(name.clone()),
                    (Read::AllInput, _) => fields = None,
                    _ => {}
                }
            }
        }
        Self { action, policies, leaves, tests, fields, remembered: HashMap::new(), scope: None }
    }

    /// `history` gives the value of each of [`Self::leaves`].
    pub fn evaluate(
        &mut self,
        request: &impl Occurrence,
        history: &[Option<bool>],
        policy: &Policy,
    ) -> Result<Arc<Matches>, String> {
        let observed = self.observe(request, history);
        if let Some(matches) = observed.as_ref().and_then(|key| self.remembered.get(key)) {
            return Ok(matches.clone());
        }
        let matches = Arc::new(self.ask_cedar(request, history, policy)?);
        if let Some(observed) = observed {
            if self.remembered.len() == MAX_REMEMBERED {
                self.remembered.clear();
            }
            self.remembered.insert(observed, matches.clone());
        }
        Ok(matches)
    }

    fn observe(&self, request: &impl Occurrence, history: &[Option<bool>]) -> Option<Observed> {
        let event = request.event();
        let values = self.fields.as_ref()?.iter().map(|name| event.input.get(name).cloned());
        let values: Vec<_> = values.chain(request.surroundings().map(|own| Some(own.key.clone()))).collect();
        let size = |value: &Value| match value {
            Value::Text(text) => text.len(),
            Value::Set(items) => items.iter().map(|item| item.len() + size_of::<String>()).sum(),
            Value::Bool(_) | Value::Int(_) | Value::Fraction(_) => 0,
            Value::List(_) | Value::Record(_) => MAX_REMEMBERED_BYTES + 1,
        };
        if values.iter().flatten().map(size).sum::<usize>() > MAX_REMEMBERED_BYTES {
            return None;
        }
        let tested = self
            .tests
            .iter()
            .map(|test| event.input.get(&test.field).and_then(Value::as_str).map(|text| test.holds(text)));
        let truths = tested.chain(history.iter().copied()).collect();
        Some(Observed { truths, values })
    }

    fn in_small_units(policies: &PolicySet) -> Result<PolicySet, String> {
        let scale = |policy: &cedar_policy::Policy| {
            let mut json = policy.to_json().map_err(|error| error.to_string())?;
            super::tools::in_small_units(&mut json["conditions"])?;
            cedar_policy::Policy::from_json(Some(policy.id().clone()), json)
                .map_err(|error| error.to_string())
        };
        let policies = policies.policies().map(scale).collect::<Result<Vec<_>, _>>()?;
        PolicySet::from_policies(policies).map_err(|error| error.to_string())
    }

    fn ask_cedar(
        &mut self,
        request: &impl Occurrence,
        history: &[Option<bool>],
        policy: &Policy,
    ) -> Result<Matches, String> {
        let (event, surroundings) = (request.event(), request.surroundings());
        if self.policies.iter().all(PolicySet::is_empty) {
            return Ok(Matches::default());
        }
        let scaled = event.input.iter().any(|(_, value)| value.has_fraction());
        let context = match (surroundings, scaled) {
            (Some(own), _) => own.context.clone(),
            (_, true) => {
                let input = schema::record_in_small_units(&event.input);
                vec![("input".into(), input.ok_or("a number is too large to be beside a fraction")?)]
            }
            _ => vec![("input".into(), schema::record(self.action, &event.input, &policy.labels))],
        };
        let block = |(&leaf, holds): (&usize, &Option<bool>)| {
            Some((policy.leaves[leaf].field.id.clone(), DogwoodValue::Bool((*holds)?)))
        };
        let blocks: Vec<_> = self
            .leaves
            .iter()
            .zip(history)
            .map(block)
            .collect::<Option<_>>()
            .ok_or("a temporal block had no value")?;
        let context = Context::from_pairs(
            context.into_iter().chain(blocks).map(|(name, value)| (name, expression(value))),
        );
        let context = context.map_err(|error| error.to_string())?;
        let [principal, action, resource] = self
            .scope
            .get_or_insert_with(|| {
                let (namespace, id) = self.action.qualified();
                [schema::PRINCIPAL, (&format!("{namespace}::Action"), id), schema::RESOURCE]
                    .map(|(ty, id)| entity(ty, id))
            })
            .clone();
        let (principal, resource) =
            surroundings.map_or((principal, resource), |own| (own.principal.clone(), own.resource.clone()));
        let request =
            Request::new(principal, action, resource, context, None).map_err(|error| error.to_string())?;
        let (mut matches, none) = (Matches::default(), Entities::empty());
        for policies in self.policies.iter().filter(|policies| !policies.is_empty()) {
            let scaled = scaled.then(|| Self::in_small_units(policies)).transpose()?;
            let entities = surroundings.map_or(&none, |own| &own.entities);
            let response =
                Authorizer::new().is_authorized(&request, scaled.as_ref().unwrap_or(policies), entities);
            // Cedar skips a rule that fails, even a forbid.
            if let Some(error) = response.diagnostics().errors().next() {
                return Err(error.to_string());
            }
            let determining: Vec<_> = response.diagnostics().reason().collect();
            for (index, rule) in
                policy.rules.iter().enumerate().filter(|(_, rule)| determining.contains(&rule.cedar.id()))
            {
                match rule.cedar.effect() {
                    Effect::Permit => matches.permits.push(index),
                    Effect::Forbid if rule.asks() => matches.asks.push(index),
                    Effect::Forbid => matches.forbids.push(index),
                }
            }
        }
        Ok(matches)
    }
}

pub(super) fn entity(ty: &str, id: &str) -> EntityUid {
    let ty = ty.parse().expect("the type names of our own schema parse");
    EntityUid::from_type_name_and_id(ty, EntityId::new(id))
}

pub(super) fn expression(value: DogwoodValue) -> RestrictedExpression {
    match value {
        DogwoodValue::Bool(value) => RestrictedExpression::new_bool(value),
        DogwoodValue::Int(value) => RestrictedExpression::new_long(value),
        DogwoodValue::String(text) => RestrictedExpression::new_string(text),
        DogwoodValue::Entity { ty, id } => RestrictedExpression::new_entity_uid(entity(&ty, &id)),
        DogwoodValue::Array(items) => RestrictedExpression::new_set(items.into_iter().map(expression)),
        DogwoodValue::Object(members) => RestrictedExpression::new_record(
            members.into_iter().map(|(name, value)| (name, expression(value))),
        )
        .expect("a map has no duplicate keys"),
        DogwoodValue::Decimal(text) => RestrictedExpression::new_decimal(text),
        DogwoodValue::Null => unreachable!("no event has a null"),
    }
}
