//! The fenced blocks of README.md and docs/, read from the pages and run.
//!
//! A block is named by its page and heading, and after the first under that heading, by its number.

mod pages;
mod readme;
mod reference;

use self::pages::{Page, box_words};
use crate::support::{Project, assert_has};

/// Makes a test of each function, and gives it the text of the blocks that it claims.
macro_rules! claims {
    ($($module:ident::$test:ident: $($name:literal),+;)+) => {
        const RUN: &[&str] = &[$($($name),+),+];
        $(#[test] fn $test() { $module::$test($(&block($name)),+) })+
    };
}

claims! {
    readme::the_first_example_needs_no_key_or_network: "README.md#box";
    readme::an_agent_runs_with_no_configuration: "README.md#with-no-configuration";
    readme::only_the_model_is_reached_after_customer_data:
        "README.md#a-rule-with-history", "README.md#a-rule-with-history 2", "README.md#a-rule-with-history 3";
    readme::a_wrapped_server_sees_one_folder:
        "README.md#wrapping-an-mcp-server", "docs/mcp.md#wrapping-a-command";
    reference::a_push_is_for_a_human_and_other_questions_for_the_reviewer:
        "docs/approvals.md#approvals", "docs/approvals.md#a-reviewer";
    reference::labels_follow_their_globs: "docs/configuration.md#labels";
    reference::routes_attach_their_secrets: "docs/credentials.md#credentials";
    reference::limits_are_in_force: "docs/hosts.md#limits";
    reference::each_type_of_server_is_reached: "docs/mcp.md#tables";
    reference::a_large_payment_is_denied: "docs/mcp.md#rules-on-a-tools-arguments";
    reference::the_fourth_post_waits:
        "docs/policy.md#policy", "docs/policy.md#denials", "docs/workbench.md#scenarios";
    reference::each_form_is_a_usual_one: "docs/policy.md#forms";
    reference::a_tool_has_what_the_agent_lacks: "docs/sandbox.md#tools";
    reference::a_strands_box_is_checked_run_and_explained: "docs/strands.md#coming-from-strands-box";
    reference::decisions_reach_a_collector_and_denials_a_file: "docs/telemetry.md#telemetry";
    reference::a_request_is_decided_without_being_made: "docs/workbench.md#describing-a-request";
    reference::the_built_in_recipes_run: "docs/workflows.md#workflows";
    reference::a_recipe_repeats_until_it_is_approved: "docs/workflows.md#recipes";
    reference::a_declared_agent_is_read_only: "docs/workflows.md#agents";
}

/// Each with the reason, and what covers it instead.
const NOT_RUN: [(&str, &str); 6] = [
    ("README.md#box 2", "It is the command that runs these tests."),
    ("docs/deployment.md#with-cargo", "It makes a release build. tests/packaging runs it."),
    ("docs/deployment.md#from-a-release-archive", "It needs root. tests/packaging unpacks and runs one."),
    ("docs/deployment.md#in-a-container", "It needs a container runtime and a registry. Nothing covers it."),
    ("docs/deployment.md#on-kubernetes", "It needs a cluster. tests/manifest validates the manifest."),
    ("docs/hosts.md#box-doctor", "It needs root and AppArmor. hosts.rs checks the profile's text."),
];

fn block(name: &str) -> String {
    let blocks = Page::read(name.split_once('#').unwrap().0).blocks;
    blocks.into_iter().find(|own| own.0 == name).unwrap_or_else(|| panic!("there is no block {name}")).1
}

/// So that a line which is added to a block fails its test, until that runs it.
#[track_caller]
fn lines<const N: usize>(block: &str) -> [&str; N] {
    let lines: Vec<_> = block.lines().collect();
    lines.try_into().unwrap_or_else(|_| panic!("the test knows of {N} lines in:\n{block}"))
}

/// Replaces what the test cannot use as it is, such as a host that the mocks have no certificate for.
#[track_caller]
fn swap(block: &str, written: &str, stand_in: &str) -> String {
    assert_has(block, written);
    block.replace(written, stand_in)
}

#[test]
fn every_fenced_block_is_claimed() {
    let mut found: Vec<_> = Page::all().into_iter().flat_map(|page| page.blocks).map(|own| own.0).collect();
    for claim in RUN.iter().chain(NOT_RUN.iter().map(|(name, _)| name)) {
        let index = found.iter().position(|own| own == claim);
        found.remove(index.unwrap_or_else(|| panic!("{claim} is gone, or is claimed twice")));
    }
    assert!(found.is_empty(), "add these to `claims!` in manual.rs, or else to `NOT_RUN`: {found:#?}");
}

#[test]
fn a_block_is_found_however_it_is_fenced() {
    let page = Page::parse("a.md", "## `box` it!\n```sh\n# a\n```\n- b\n  ~~~\n  ~~~\n# C\n> ```\n> ```\n");
    let blocks: Vec<_> = page.blocks.iter().map(|(name, text)| (&**name, &**text)).collect();
    assert_eq!(blocks, [("a.md#box-it", "# a\n"), ("a.md#box-it 2", ""), ("a.md#c", "")]);
}

#[test]
fn a_block_that_is_not_run_parses_and_names_files_that_exist() {
    let (project, mut commands) = (Project::empty(), 0);
    for (name, _) in NOT_RUN {
        let text = block(name);
        project.write("block.sh", &text);
        project.outside("bash -n block.sh").succeeds();
        for line in text.lines().filter(|own| own.starts_with("box ") || own.starts_with("docker run ")) {
            let help = project.run(&[&box_words(line)[..], &["--help"]].concat()).succeeds();
            assert_has(&help, &format!("Usage: box {}", box_words(line)[0]));
            commands += 1;
        }
        for word in text.split_whitespace() {
            if ["deploy/", "examples/", "tests/"].iter().any(|top| word.starts_with(top)) {
                assert!(pages::in_checkout(word).exists(), "{name} names {word}");
            } else if word.ends_with(".tar.gz") {
                assert_has(word, concat!("box-", env!("CARGO_PKG_VERSION"), "-"));
            }
        }
    }
    assert_eq!(commands, 3);
}
