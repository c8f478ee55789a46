//! Requests whose verdict is a question.

use super::turn::{Pending, Turn};
use super::{Actor, Permit, Permitter};
use crate::approvals::{Answers, Asked, Context, Question, UNMATCHED};
use crate::denial::Cause;
use crate::event::{Action, Kind, Request};
use crate::{Denial, Reason};

/// One action that raises more questions than this, as a directory's rename can, is denied.
const MAX_QUESTIONS: usize = 100;

impl Turn<'_> {
    /// Takes the verdict that the request would have with no question, and the rules that ask.
    pub fn with_questions(
        &self,
        pending: &Pending,
        verdict: Result<Permitter, Cause>,
        asking: &[usize],
    ) -> Result<Permitter, Cause> {
        let policy = self.policy();
        let binds = !pending.questions.is_empty() || asking.iter().any(|&rule| policy.binds(rule));
        let unmatched = match &verdict {
            Err(Cause::NoPermit { remedy }) if policy.asks_unmatched(pending.event.action) => {
                Some(Reason::new(UNMATCHED, format!("No rule covers it. {remedy}")))
            }
            Ok(_) if !asking.is_empty() || !pending.questions.is_empty() => None,
            // A layer's question is asked even where the box's own rules are only recorded.
            Err(cause) if self.only_logs(cause) && binds => None,
            _ => return verdict,
        };
        let (actor, request, answers) = (self.actor(), &pending.event, pending.answers.as_ref());
        let mut open = Asked { request: request.clone(), rules: Vec::new(), human: false, binds };
        let rules = asking.iter().map(|&rule| (policy.reason(rule).clone(), policy.is_for_a_human(rule)));
        let own = pending.questions.iter().map(|own| (own.clone(), true));
        for (rule, human) in rules.chain(own).chain(unmatched.map(|rule| (rule, false))) {
            let saved = || {
                let answer = actor.0.log.desk.as_ref()?.shelves.answer(request, actor.run(), &rule.id)?;
                answers
                    .filter(|_| answer.is_ok())
                    .inspect(|answers| answers.add(request, vec![rule.clone()], None));
                Some(answer)
            };
            match answers.and_then(|answers| answers.of(request, &rule.id)).or_else(saved) {
                Some(Ok(())) => {}
                Some(Err(why)) => {
                    let description =
                        Some(rule.description.map_or(why.clone(), |own| format!("{own} {why}")).into());
                    return Err(Cause::Forbidden {
                        reasons: vec![Reason { description, ..rule }],
                        fixed: true,
                    });
                }
                None if open.rules.contains(&rule) => {}
                None => {
                    open.rules.push(rule);
                    open.human |= human;
                }
            }
        }
        if open.rules.is_empty() { Ok(Permitter::Grant("approved")) } else { Err(Cause::Asks(open.into())) }
    }

    /// The question, if this verdict is one and the caller can have it asked.
    pub fn question(&mut self, pending: &Pending, verdict: &Result<Permitter, Cause>) -> Option<Denial> {
        let cause = verdict.as_ref().err().filter(|cause| {
            matches!(cause, Cause::Asks(_)) && pending.answers.is_some() && !self.only_logs(cause)
        })?;
        let because = self.witnesses(pending);
        Some(Denial { because, open: true, ..Denial::new(pending.subject.clone(), cause.clone()) })
    }
}

impl Actor {
    /// What a request for this action must be given for its question to be asked. `None` if it can have none.
    pub fn answers_for(&self, action: Action) -> Option<Answers> {
        self.policy().may_ask(action).then(Answers::default)
    }

    /// The same, for one that may have a question of the box's own.
    pub fn answers_to(&self, request: &Request) -> Option<Answers> {
        request.has_question().then(Answers::default).or_else(|| self.answers_for(request.action))
    }

    /// Whether deciding it would raise a question.
    pub fn would_ask(&self, request: &Request) -> bool {
        self.policy().may_ask(request.action) && {
            let (mut request, mut turn) = (request.clone(), self.turn());
            let pending = turn.rehearse(self.event(&mut request, Kind::Probe), request);
            turn.verdict(&pending)
                .is_err_and(|cause| matches!(cause, Cause::Asks(_)) && !turn.only_logs(&cause))
        }
    }

    /// Waits for the answer to an [open](Denial::is_question) question, for as long as it is `wanted`, and adds it to
    /// `answers`. The request must then be decided again.
    pub fn ask(&self, denial: &Denial, answers: &Answers, context: Context, wanted: &dyn Fn() -> bool) {
        let Cause::Asks(asked) = &denial.cause else { return };
        let edition = self.edition();
        let answer = match self.0.log.desk.as_ref().zip(self.0.asker.as_ref()) {
            _ if answers.count() >= MAX_QUESTIONS => {
                Some(Err("It needs approval for too many things at once.".into()))
            }
            Some((desk, asker)) => {
                let question =
                    Question::new(asked, self.run(), &self.0.source, context, denial.because.clone());
                desk.ask(question, asker, wanted, &|| self.edition() != edition)
            }
            None => Some(Err("It needs approval, which cannot be had here.".into())),
        };
        answer.into_iter().for_each(|answer| answers.add(&asked.request, asked.rules.clone(), answer.err()));
    }

    /// As [`Self::decide`], for a caller that holds no lock and can wait.
    pub fn decide_asking(
        &self,
        request: Request,
        context: impl Fn() -> Context,
        wanted: &dyn Fn() -> bool,
    ) -> Result<Permit, Denial> {
        let Some(answers) = request.answers.clone().or_else(|| self.answers_to(&request)) else {
            return self.decide(request);
        };
        loop {
            match self.decide(request.clone().with_answers(Some(&answers))) {
                Err(denial) if denial.is_question() => self.ask(&denial, &answers, context(), wanted),
                decided => return decided,
            }
        }
    }
}
