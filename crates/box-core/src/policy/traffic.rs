//! What the rules need to see of network traffic.

use super::leaf::Leaf;
use super::shape::{Read, Test};
use super::{Matches, Policy, Rule};
use crate::Reason;
use crate::event::{Event, Kind, Value};

/// The fields of a request that a tunnel keeps out of sight.
const INNER: [&str; 5] = ["method", "path", "query", "body_bytes", "intercepted"];

/// How well the size of a body must be known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sizing {
    Unneeded,
    /// It can be decided again as it grows.
    Running,
    /// It goes into the history, so it must be known beforehand.
    Exact,
}

impl Rule {
    pub(super) fn uses(&self, field: &str) -> bool {
        let mut tested = false;
        self.shape.tests(true, &mut |test, _| tested |= test.field == field);
        let reads =
            |read: &&Read| matches!(read, Read::Field(own) if own == field) || **read == Read::AllInput;
        tested || self.shape.reads().iter().any(reads)
    }

    /// False only if what is known of `request`, apart from the `unknown` fields, rules it out.
    fn could_hold(&self, request: &Event, unknown: &[&str]) -> bool {
        let port = match request.input.get("port") {
            Some(Value::Int(port)) => port.to_string(),
            _ => String::new(),
        };
        let known = |field: &str| match field {
            _ if unknown.contains(&field) => None,
            "port" => Some(port.as_str()),
            _ => request.input.get(field)?.as_str(),
        };
        self.shape.holds(known) != Some(false)
    }

    pub(super) fn could_decide(&self, request: &Event, unknown: &[&str]) -> bool {
        self.actions.contains(&request.action) && self.could_hold(request, unknown)
    }
}

impl Leaf {
    /// For each past event that `request` could become, whether the block names its host.
    fn could_seek(&self, request: &Event, unknown: &[&str]) -> impl Iterator<Item = bool> {
        let agrees = |(name, literal): &(String, Value)| {
            let field = name.strip_prefix("input.").filter(|field| !unknown.contains(field));
            field.is_none_or(|field| request.input.get(field) == Some(literal))
        };
        let sought = self.sought.iter().filter(|sought| sought.action == Some(request.action));
        sought
            .filter(move |sought| sought.literals.iter().all(agrees))
            .map(|sought| sought.literal("input.host").is_some())
    }
}

impl Policy {
    pub(crate) fn sizing(&self, request: &Event) -> Sizing {
        const SIZE: [&str; 1] = ["body_bytes"];
        let exact = |leaf: &Leaf| {
            leaf.fields.iter().any(|field| field == SIZE[0])
                && (self.rules[leaf.rule].could_decide(request, &SIZE)
                    || leaf.could_seek(request, &SIZE).next().is_some())
        };
        if self.leaves.iter().any(exact) {
            Sizing::Exact
        } else if self.rules.iter().any(|rule| rule.could_decide(request, &SIZE) && rule.uses(SIZE[0])) {
            Sizing::Running
        } else {
            Sizing::Unneeded
        }
    }

    /// Whether a rule depends on the address that a host is at.
    pub fn uses_addresses(&self, host: &str) -> bool {
        let concerns =
            |rule: &Rule| rule.shape.holds(|field| (field == "host").then_some(host)) != Some(false);
        ["ip", "ip4", "ip6"].iter().any(|&field| {
            self.rules.iter().any(|rule| rule.uses(field) && concerns(rule))
                || self.leaves.iter().any(|leaf| leaf.fields.iter().any(|own| own == field))
        })
    }

    /// Whether the rule says different things of different requests to one host.
    fn looks_inside(&self, index: usize) -> bool {
        let of_request =
            |leaf: &Leaf| leaf.request_fields.iter().any(|field| INNER.contains(&field.as_str()));
        INNER.iter().any(|field| self.rules[index].uses(field))
            || self.leaves.iter().any(|leaf| leaf.rule == index && of_request(leaf))
    }

    /// The matches that hold for every request to a host.
    pub(crate) fn for_any_request(&self, matches: &Matches) -> Matches {
        let general =
            |rules: &[usize]| rules.iter().copied().filter(|&rule| !self.looks_inside(rule)).collect();
        Matches {
            permits: general(&matches.permits),
            forbids: general(&matches.forbids),
            asks: general(&matches.asks),
        }
    }

    /// A rule that could refuse or count some of the requests in a tunnel, if it saw them.
    pub(crate) fn inspector(&self, request: &Event) -> Option<&Reason> {
        let refuses = |&index: &usize| {
            let rule = &self.rules[index];
            rule.forbids() && rule.could_decide(request, &INNER) && self.looks_inside(index)
        };
        let counts = |leaf: &&Leaf| {
            let concerned = self.rules[leaf.rule].could_hold(request, &INNER);
            leaf.could_seek(request, &INNER).any(|named| named || concerned)
        };
        let rule =
            (0..self.rules.len()).find(refuses).or_else(|| Some(self.leaves.iter().find(counts)?.rule));
        rule.map(|rule| self.reason(rule))
    }

    /// Whether some permit is for the requests to this host.
    pub(crate) fn permits_some_requests(&self, request: &Event) -> bool {
        self.rules.iter().any(|rule| !rule.forbids() && rule.could_decide(request, &INNER))
    }

    /// For each past event that some block looks for, whether the request could become it.
    pub(crate) fn soughts(&self, request: &Event) -> Vec<bool> {
        let sought = self.leaves.iter().flat_map(|leaf| &leaf.sought);
        sought.map(|sought| Kind::LOGGED.iter().any(|&kind| sought.may_match_input(request, kind))).collect()
    }

    /// Whether history can change the verdict on this request.
    pub(crate) fn depends_on_history(&self, request: &Event) -> bool {
        self.leaves.iter().any(|leaf| self.consults(leaf, request))
    }

    /// Whether the rule tests for this very value, with no wildcard.
    pub(crate) fn names(&self, rule: usize, field: &str, value: &str) -> bool {
        let exact = |test: &&Test| test.is_exact() && test.prefix() == value;
        self.rules[rule].shape.positive_tests(field).iter().any(exact)
    }
}
