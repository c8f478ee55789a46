//! Counts and sums under concurrency.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::{ask, forbid, shell};
use crate::history::{THREE_POSTS, post};
use crate::support::mock::{Mock, NETWORK, reply};
use crate::support::{Project, assert_has, eventually};

/// It holds each request whose query has `hold` until the flag is set, and fails those with `fail`.
fn holding() -> (Mock, Arc<AtomicBool>) {
    let released = Arc::new(AtomicBool::new(false));
    let flag = released.clone();
    let api = Mock::new(move |request| {
        tokio::task::block_in_place(|| {
            eventually("it is released", || flag.load(SeqCst) || !request.target.contains("hold"))
        });
        reply(if request.target.contains("fail") { 500 } else { 200 }, "")
    });
    (api, released)
}

#[test]
fn fifty_posts_at_once_put_exactly_three_through_and_those_go_together() {
    let ((api, released), project) = (holding(), Project::new(NETWORK, THREE_POSTS).with_mocks());
    let run = project.start_exec(&[
        "bash",
        "-c",
        &format!("for _ in {{1..50}}; do {} & done; wait", post(&api, "?hold")),
    ]);
    eventually("three are in flight", || api.seen().len() == 3);
    released.store(true, SeqCst);
    let statuses = run.finish().succeeds();
    assert_eq!(
        (statuses.matches("200").count(), statuses.matches("403").count(), api.seen().len()),
        (3, 47, 3)
    );
}

#[test]
fn a_post_that_fails_gives_its_place_to_one_that_was_held() {
    let ((api, released), project) = (holding(), Project::new(NETWORK, THREE_POSTS).with_mocks());
    let failing = project.start_exec(&[
        "bash",
        "-c",
        &format!("for _ in 1 2 3; do {} & done; wait", post(&api, "?hold,fail")),
    ]);
    eventually("three are in flight", || api.seen().len() == 3);
    let held = project.start_exec(&[
        "bash",
        "-c",
        &format!("for _ in {{1..5}}; do {} & done; wait", post(&api, "")),
    ]);
    eventually("five more have connected", || project.verdicts("net:connect").len() >= 9);
    project.sh(&format!("curl -sf {}/other", api.url("api.test"))).succeeds();
    assert_eq!(api.seen().len(), 4);
    released.store(true, SeqCst);
    assert_eq!(failing.finish().succeeds(), "500\n".repeat(3));
    assert_eq!(held.finish().succeeds().matches("200").count(), 3);
}

#[test]
fn a_sum_holds_only_what_could_pass_it_and_denies_that_after_thirty_seconds() {
    let sum = "when temporal { sum_within(n, 1h, Box::Action::\"http:request\"::response{ input.body_bytes: n, output.status: 200 }) >= 10 }";
    let ((api, released), project) =
        (holding(), Project::new(NETWORK, &forbid("sum", "http:request", sum)).with_mocks());
    let send = |body: &str, query: &str| {
        format!("curl -s -w '%{{http_code}}' -d {body} {}/?{query}", api.url("api.test"))
    };
    let first = project.start_exec(&["sh", "-c", &send("123456", "hold,fail")]);
    eventually("it is in flight", || api.seen().len() == 1);
    assert_eq!(project.sh(&send("1234", "")).succeeds(), "200");
    let start = Instant::now();
    assert_has(&project.sh(&send("1", "")).succeeds(), "no answer for 30 s");
    assert!(start.elapsed() >= Duration::from_secs(30));
    released.store(true, SeqCst);
    assert_eq!(first.finish().succeeds(), "500");
    assert_eq!(project.sh(&send("123456", "")).succeeds(), "200");
    assert_has(&project.sh(&send("1", "")).succeeds(), "[policy: sum]");
}

#[test]
fn retry_after_is_given_when_waiting_helps_and_is_enough() {
    let never = forbid("never", "http:request", "when { context.input.query == \"never\" }");
    let (api, project) =
        (Mock::ok(), Project::new(NETWORK, &(THREE_POSTS.replace("10m", "4s") + &*never)).with_mocks());
    let shell = &mut shell(&project);
    let wait = |query| post(&api, query).replace("http_code}", "http_code} %header{retry-after}");
    assert_eq!(ask(shell, &format!("{0}; sleep 2; {0}; {0}", wait(""))), "200 200 200");
    assert_eq!(ask(shell, &wait("?never")), "403");
    let answer = ask(shell, &wait(""));
    // The first post is the one that has to lapse. On a slow machine it may have already.
    assert!(["403 2", "403 1", "200"].contains(&&*answer), "{answer}");
    assert_eq!(
        ask(shell, &format!("sleep {}; {}", answer.strip_prefix("403 ").unwrap_or("4"), wait(""))),
        "200"
    );
    project.configure(NETWORK, THREE_POSTS);
    let seconds: u32 = project.sh(&wait("")).succeeds()["403 ".len()..].trim().parse().unwrap();
    assert!((540..=598).contains(&seconds), "{seconds}");
}

#[test]
fn a_held_post_that_is_given_up_uses_no_budget() {
    let ((api, released), project) = (holding(), Project::new(NETWORK, THREE_POSTS).with_mocks());
    let script = format!("for _ in 1 2 3; do {} & done; wait", post(&api, "?hold,fail"));
    let failing = project.start_exec(&["bash", "-c", &script]);
    eventually("three are in flight", || api.seen().len() == 3);
    let shell = &mut shell(&project);
    ask(shell, &format!("for _ in 1 2 3; do timeout 1 {} & done; wait", post(&api, "")));
    released.store(true, SeqCst);
    failing.finish().succeeds();
    let statuses = ask(shell, &format!("for _ in 1 2 3 4; do {}; done", post(&api, "")));
    assert_eq!((statuses.matches("200").count(), api.seen().len()), (3, 6), "{statuses}");
}

#[test]
fn a_budget_that_is_added_counts_the_posts_in_flight() {
    let ((api, released), project) = (holding(), Project::new(NETWORK, "").with_mocks());
    let script = format!("for _ in 1 2 3; do {} & done; wait", post(&api, "?hold"));
    let first = project.start_exec(&["bash", "-c", &script]);
    eventually("three are in flight", || api.seen().len() == 3);
    project.configure(NETWORK, THREE_POSTS);
    eventually("it is reloaded", || !project.verdicts("policy:reload").is_empty());
    project.sh(&format!("timeout 1 {}", post(&api, ""))).exits(124);
    released.store(true, SeqCst);
    assert_eq!(first.finish().succeeds().matches("200").count(), 3);
    assert_has(&project.sh(&post(&api, "")).succeeds(), "403");
    assert_eq!(api.seen().len(), 3);
}

#[test]
fn a_rule_about_failures_holds_no_request_back() {
    let failed =
        "when temporal { formerly within 1h Box::Action::\"http:request\"::response{ output.status: 500 } }";
    let (api, released) = holding();
    let project = Project::new(NETWORK, &forbid("stop", "http:request", failed)).with_mocks();
    let slow = project.start_exec(&["bash", "-c", &post(&api, "?hold")]);
    eventually("one is in flight", || api.seen().len() == 1);
    assert_has(&project.sh(&post(&api, "?fail")).succeeds(), "500");
    assert_has(&project.sh(&post(&api, "")).succeeds(), "403");
    released.store(true, SeqCst);
    slow.finish().succeeds();
}
