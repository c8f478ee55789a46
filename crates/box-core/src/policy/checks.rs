//! Rules that validate but could never do what they say.

use std::path::Path;

use super::Rule;
use super::leaf::{Leaf, Sought};
use super::shape::{Read, Test};
use crate::event::{Action, FileOperation};
use crate::paths::{expand, resolve_existing, spell, within};
use crate::source::Mistake;

const MEDIATED_READS: [FileOperation; 2] = [FileOperation::ReadContent, FileOperation::Enumerate];

const OPENS: [FileOperation; 3] =
    [FileOperation::ReadContent, FileOperation::Enumerate, FileOperation::WriteContent];

/// The fields in which a `*` can only be meant as a wildcard.
const NAMES: [&str; 5] = ["cwd", "host", "path", "program", "program_path"];

/// What only a shell itself can do, unlike `echo` or `kill`.
const BUILTINS: [&str; 10] = [".", "alias", "cd", "eval", "exec", "export", "set", "source", "trap", "unset"];

const HTTP_METHODS: [&str; 7] = ["DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT"];

fn unmediated() -> Mistake {
    Mistake::new(
        "the rule cannot be enforced: it matches only `stat`, `readlink`, `chdir` or access tests, \
         which are not mediated",
        "match `read_content` or `enumerate`, or leave the path out of every grant",
    )
}

fn never_raised() -> Mistake {
    Mistake::new(
        "the rule cannot be enforced: `fs:other` is never raised",
        "use `fs:read`, `fs:write`, `fs:delete` or `fs:move`",
    )
}

fn starred(text: &str, is_file: bool) -> Mistake {
    let fix = if is_file {
        "give the paths a label, and test `input.labels.NAME: true`"
    } else {
        "write a block for each value"
    };
    Mistake::new(format!("\"{text}\" is no pattern: past events match by equality only"), fix)
}

fn builtin(name: &str) -> Mistake {
    Mistake::new(
        format!("\"{name}\" can never match: a shell starts no program for its own builtin"),
        "write the rule on the files or hosts that it is to guard",
    )
}

pub(super) fn rule(rule: &Rule, home: &Path) -> Result<(), Mistake> {
    if rule.actions.is_empty() {
        return Err(never_raised());
    }
    if rule.asks() && !(rule.forbids() && matches!(super::annotation(&rule.cedar, "ask"), Some("" | "human")))
    {
        return Err(Mistake::new("only a forbid can ask", "put `@ask` or `@ask(\"human\")` on a forbid"));
    }
    if rule.shape.reads().contains(&&Read::Output) {
        return Err(Mistake::new(
            "the rule cannot be enforced: a request is decided before it has `context.output`",
            "match `output` on a past `::response` in a temporal block",
        ));
    }
    if rule.forbids()
        && rule.actions == [Action::FsRead]
        && !MEDIATED_READS.iter().any(|&operation| rule.may_match(operation))
    {
        return Err(unmediated());
    }
    // A tool's arguments are spelled as its server likes.
    if rule.actions.iter().any(|action| action.is_tool()) {
        return Ok(());
    }
    let on_files = rule.actions.iter().all(|action| action.is_file());
    let (on_some_files, mut mistake) = (rule.actions.iter().any(|action| action.is_file()), Ok(()));
    rule.shape.tests(true, &mut |test, _| {
        if mistake.is_ok() {
            // In a rule for files and requests alike, only a path in the home is surely a file's.
            mistake =
                spelling(test, on_files || (on_some_files && within(Path::new(test.prefix()), home)), home);
        }
    });
    mistake?;
    let programs = rule.shape.positive_tests("program");
    let is_builtin = |test: &&Test| test.is_exact() && BUILTINS.contains(&test.prefix());
    if let Some(test) = programs.into_iter().find(is_builtin).filter(|_| rule.forbids()) {
        return Err(builtin(test.prefix()));
    }
    // A permit that cannot match only denies. A rule for several hosts may list both spellings.
    for field in ["path", "program_path", "cwd"]
        .into_iter()
        .filter(|&field| rule.forbids() && (on_some_files || field != "path"))
    {
        let tests = rule.shape.positive_tests(field);
        for test in &tests {
            if let Some(real) =
                through_link(test, home).filter(|real| !tests.iter().any(|other| other.prefix() == real))
            {
                return Err(linked(test, &real));
            }
        }
    }
    Ok(())
}

fn linked(test: &Test, real: &str) -> Mistake {
    let cause =
        format!("\"{}\" can never match: it leads through a link, and rules see true paths", test.prefix());
    Mistake::new(cause, format!("write \"{real}\""))
}

/// The true spelling of a test's literal start, if that is another.
fn through_link(test: &Test, home: &Path) -> Option<String> {
    let prefix = test.prefix();
    let (whole, begun) = prefix.split_at(if test.is_exact() { prefix.len() } else { prefix.rfind('/')? });
    let path = expand(whole, Path::new("/"), home);
    // A link itself can be deleted or moved, so for an exact file path only its directory counts.
    let real = match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if test.is_exact() && test.field == "path" => {
            resolve_existing(parent).join(name)
        }
        _ => resolve_existing(&path),
    };
    (real != path && !within(&path, "/proc")).then(|| spell(&real, home) + begun)
}

pub(super) fn leaf(leaf: &Leaf, home: &Path) -> Result<(), Mistake> {
    for sought in &leaf.sought {
        let action = sought.action.ok_or_else(never_raised)?;
        let mediated = |name| MEDIATED_READS.iter().any(|operation| operation.name() == name);
        if action == Action::FsRead && !sought.literal("input.operation").is_none_or(mediated) {
            return Err(unmediated());
        }
        for (name, value) in sought.literals.iter().filter(|_| !action.is_tool()) {
            if let (Some(field), Some(text)) = (name.strip_prefix("input."), value.as_str()) {
                let test = Test { field: field.to_owned(), pieces: vec![text.to_owned()] };
                spelling(&test, action.is_file(), home)?;
                if NAMES.contains(&field) && text.contains('*') {
                    return Err(starred(text, field == "path" && action.is_file()));
                }
                if field == "program" && BUILTINS.contains(&text) {
                    return Err(builtin(text));
                }
                let is_path =
                    (field == "path" && action.is_file()) || ["program_path", "cwd"].contains(&field);
                // What is read or written is the link's target.
                let whole = Test {
                    field: if matches!(action, Action::FsRead | Action::FsWrite) {
                        "target".into()
                    } else {
                        field.into()
                    },
                    ..test
                };
                if let Some(real) = is_path.then(|| through_link(&whole, home)).flatten() {
                    return Err(linked(&whole, &real));
                }
            }
        }
    }
    Ok(())
}

/// Outcomes that Strands Box logs where this box logs another. A rule of `all` that seeks both misses nothing.
pub(super) fn outcomes(leaf: &Leaf, all: &[Leaf]) -> Result<(), Mistake> {
    let siblings = || all.iter().filter(|other| other.rule == leaf.rule).flat_map(|other| &other.sought);
    let result_is = |sought: &Sought, id: &str| sought.literal("output.result") == Some(id);
    for sought in &leaf.sought {
        let same_action = || siblings().filter(|other| other.action == sought.action);
        let may_open = matches!(sought.action, Some(Action::FsRead | Action::FsWrite))
            && sought
                .literal("input.operation")
                .is_none_or(|name| OPENS.iter().any(|own| own.name() == name));
        if may_open
            && result_is(sought, "completed")
            && !same_action().any(|other| result_is(other, "descriptor_issued"))
        {
            return Err(Mistake::new(
                "\"completed\" misses every file that is opened, whose result is `descriptor_issued`",
                "remove the test of `output.result`: what has failed has no `::response`",
            ));
        }
        // One that loosens only denies by what it misses.
        if matches!(sought.action, Some(Action::ShellExec | Action::ShellSpawn))
            && !sought.loosens
            && matches!(status_of(sought), Some(129..=159))
            && !same_action().any(|other| status_of(other) == Some(-1))
        {
            return Err(Mistake::new(
                "a status of 128 plus a signal misses the launch that the signal has ended, which has -1",
                "look for `output.status: -1` in this rule, in its place or as well",
            ));
        }
    }
    Ok(())
}

fn status_of(sought: &Sought) -> Option<i64> {
    sought.literals.iter().find(|(name, _)| name == "output.status").and_then(|(_, value)| value.as_int())
}

/// Values have one spelling, so a literal in any other never matches.
fn spelling(test: &Test, on_files: bool, home: &Path) -> Result<(), Mistake> {
    let written = test.pieces.join("*");
    let never = |reason: &str, fix: String| {
        Err(Mistake::new(format!("\"{written}\" can never match: {reason}"), fix))
    };
    let instead = |text: &str| format!("write \"{text}\"");
    match test.field.as_str() {
        "path" if !written.starts_with(['/', '~', '*']) && !on_files => {
            never("paths start with a slash", instead(&format!("/{written}")))
        }
        "path" if !on_files && written.contains('?') => {
            never("a URL's path has no query", "test `query` separately".into())
        }
        "path" if !on_files => Ok(()),
        "source"
            if !["agent", "tool.", "mcp.", "fetch."].iter().any(|own| {
                test.prefix().starts_with(own) || (!test.is_exact() && own.starts_with(test.prefix()))
            }) =>
        {
            never("no sandbox is called that", "write `agent`, `tool.NAME` or `mcp.NAME`".into())
        }
        "program" if written.contains('/') => {
            never("`program` is a base name", "test `program_path` instead".into())
        }
        "method"
            if HTTP_METHODS.contains(&written.to_ascii_uppercase().as_str())
                && !HTTP_METHODS.contains(&written.as_str()) =>
        {
            never("HTTP methods are in capitals", instead(&written.to_ascii_uppercase()))
        }
        "host" if written.contains('/') || written.matches(':').count() == 1 && test.is_exact() => {
            never("a host has no scheme, port or path", "test `port` and `path` separately".into())
        }
        "path" | "program_path" | "cwd" => {
            if within(Path::new(test.prefix()), home) {
                let spelled = spell(Path::new(&written), home);
                never("paths in the home directory start with `~`", instead(&spelled))
            } else if written.len() > 1 && written.ends_with('/') {
                never("paths have no trailing slash", instead(written.trim_end_matches('/')))
            } else if ["//", "/./", "/../"].iter().any(|part| written.contains(part)) {
                never("paths have no empty, `.` or `..` part", "write the plain path".into())
            } else if !written.starts_with(['/', '~', '*']) {
                never("paths are absolute", "start it with `/`, `~/` or `*/`".into())
            } else {
                Ok(())
            }
        }
        "host" if written != written.to_ascii_lowercase() || written.ends_with('.') => never(
            "hosts are lowercase, with no trailing dot",
            instead(written.to_ascii_lowercase().trim_end_matches('.')),
        ),
        _ => Ok(()),
    }
}
