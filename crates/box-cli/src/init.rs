//! `box init`: a short baseline for the project in the working directory.

use std::path::Path;

use box_core::SourceFile;
use box_core::config::{FILE_NAME, search};
use box_core::harness::Harness;

use crate::error::{Error, say};
use crate::invocation::Invocation;
use crate::mcp::Files;

/// What shows that a project is worked on with each agent.
const TRACES: [(&str, &[&str]); 5] = [
    ("claude-code", &["CLAUDE.md", ".claude"]),
    ("codex", &[".codex"]),
    ("gemini-cli", &["GEMINI.md", ".gemini"]),
    ("kiro-cli", &[".kiro"]),
    ("opencode", &["opencode.json", ".opencode"]),
];
/// Each language's file, and how a launch of its tests is known.
const LANGUAGES: [(&str, &[&str], &str); 6] = [
    ("Rust", &["Cargo.toml"], r#"input.program: "cargo", input.subcommand: "test""#),
    ("Go", &["go.mod"], r#"input.program: "go", input.subcommand: "test""#),
    ("Python", &PYTHON, r#"input.program: "pytest""#),
    ("JavaScript", &["package.json"], r#"input.program: "npm", input.subcommand: "test""#),
    ("Java", &["pom.xml"], r#"input.program: "mvn", input.subcommand: "test""#),
    ("Make", &["Makefile"], r#"input.program: "make", input.subcommand: "test""#),
];
const PYTHON: [&str; 3] = ["pyproject.toml", "requirements.txt", "setup.py"];
const SERVER_LISTS: [&str; 4] =
    [".mcp.json", ".cursor/mcp.json", ".kiro/settings/mcp.json", ".vscode/mcp.json"];

fn has(project: &Path, names: &[&str]) -> bool {
    names.iter().any(|name| project.join(name).exists())
}

fn config(harness: Option<&str>, languages: &[&str]) -> String {
    let harness = harness.map(|name| format!(", \"{name}\"")).unwrap_or_default();
    let languages = if languages.is_empty() { "its".into() } else { languages.join(", ") };
    format!(
        r#"# `dev` grants this project, {languages} tools and downloads of packages. `box policy show` prints every rule.
presets = ["dev"{harness}]
policy = "policy.dw"

[agent.filesystem]
# read = ["~/other-project"]
# deny = ["private/**"]

[network]
# allow = ["api.example.com"]
# publish = [3000]              # your localhost:3000 reaches the box's
"#
    )
}

fn policy(tests: Option<&str>) -> String {
    let example = tests.map(|tests| {
        format!(
            r#"
// @id("tests_before_push") @ask
// @description("No test has passed in the last 15 minutes.")
// forbid (principal, action == Box::Action::"shell:spawn", resource)
// when {{ context.input.program == "git" && context.input has subcommand && context.input.subcommand == "push" }}
// unless temporal {{ formerly within 15m Box::Action::"shell:spawn"::response{{ {tests}, output.status: 0 }} }};
"#
        )
    });
    format!(
        "// A forbid here beats every grant, and `@ask` makes it a question. Try a rule with `box policy check`.\n{}",
        example.unwrap_or_default()
    )
}

impl Invocation {
    pub fn detect_harness(&self) -> Option<&'static str> {
        let project = &self.caller.cwd;
        let uses_strands = PYTHON.iter().any(|name| {
            SourceFile::read(&project.join(name)).is_ok_and(|file| file.text.contains("strands-agents"))
        });
        let traced = TRACES.iter().find(|(_, names)| has(project, names)).map(|(name, _)| *name);
        let installed = || {
            Harness::known()
                .find(|(_, program)| search(program.as_ref(), self.caller.search_path()).next().is_some())
        };
        traced.or(uses_strands.then_some("strands")).or_else(|| Some(installed()?.0))
    }

    pub fn init(&self, wanted: Option<&str>) -> Result<u8, Error> {
        let harness = wanted.map(harness_named).transpose()?.or_else(|| self.detect_harness());
        let project = &self.caller.cwd;
        let found: Vec<_> = LANGUAGES.iter().filter(|(_, names, _)| has(project, names)).collect();
        let languages: Vec<_> = found.iter().map(|(name, ..)| *name).collect();
        let path = project.join(self.named.clone().unwrap_or(FILE_NAME.into()));
        let paths = [path.clone(), path.with_file_name("policy.dw")];
        if let Some(taken) = paths.iter().find(|path| path.symlink_metadata().is_ok()) {
            return Err(Error::Exists(taken.clone()));
        }
        let [config_path, policy_path] = paths.map(|path| box_core::paths::resolve_existing(&path));
        let mut files = Files {
            config: SourceFile::new(config_path, config(harness, &languages)),
            policy: SourceFile::new(policy_path, policy(found.first().map(|(.., tests)| *tests))),
            // Trust would cover what is in there too.
            trusted: !path.with_file_name(".box").exists(),
        };
        files.load(&self.caller)?;
        let lists = SERVER_LISTS.iter().map(|name| project.join(name)).filter(|list| list.is_file());
        let servers: Vec<_> = lists.flat_map(|list| files.adopt(&list, &self.caller)).collect();
        files.write(&self.caller)?;
        let servers = (!servers.is_empty()).then(|| format!("the MCP servers {}", servers.join(", ")));
        let all: Vec<_> = harness.into_iter().chain(languages).chain(servers.as_deref()).collect();
        let what = if all.is_empty() { "any command".into() } else { all.join(", ") };
        say(format_args!(
            "wrote {} and policy.dw, for {what}",
            path.strip_prefix(project).unwrap_or(&path).display()
        ));
        if !files.trusted {
            say(format_args!("read what is in .box, and run `box trust`"));
        }
        Ok(0)
    }
}

pub fn harness_named(name: &str) -> Result<&'static str, Error> {
    Harness::named(name).map(|harness| harness.name).ok_or_else(|| Error::NoHarness(name.into()))
}
