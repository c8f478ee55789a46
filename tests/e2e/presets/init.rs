//! `box init`.

use crate::support::{Project, assert_has};

#[test]
fn it_writes_a_trusted_baseline_for_what_it_finds() {
    let project = Project::empty();
    ["Cargo.toml", "package.json", "CLAUDE.md", "~/notes/a"].iter().for_each(|file| project.write(file, ""));
    let servers =
        r#"{"mcpServers": {"own": {"command": "cat"}, "greedy": {"command": "cat", "args": ["~/notes"]}}}"#;
    project.write(".mcp.json", servers);
    let said = project.run(&["init"]).stderr;
    assert_has(&said, "for claude-code, Rust, JavaScript, the MCP servers own\n");
    assert_has(&said, "`greedy` is left as it is: it wants a secret, a host or other files");
    assert!(project.read("box.toml").lines().count() < 25 && !project.read("box.toml").contains("notes"));

    project.script("~/bin/claude", "#!/bin/sh\necho ran \"$@\"");
    let path = project.at("~/bin");
    let project = project.with_path(path.to_str().unwrap());
    for words in [&["run", "--", "claude", "-p"][..], &["run", "--", "-p"]] {
        let ran = project.run(words);
        assert!(ran.stdout == "ran -p\n" && !ran.stderr.contains("trust"), "{ran:?}");
    }
    let before = project.read("box.toml");
    project.run(&["init", "codex"]).fails("exists already").exits(125);
    assert_eq!(project.read("box.toml"), before);
    // Its example holds once it is switched on.
    project.outside("sed -i '2,$s,^// ,,' policy.dw; box trust --yes").succeeds();
    assert_has(&project.run(&["policy", "check"]).succeeds(), "0 warnings");
    let _ = project.dev("git push").fails("[policy: tests_before_push]");
}

#[test]
fn it_takes_a_name_or_nothing_and_refuses_what_could_not_run() {
    let project = Project::empty();
    project.run(&["init", "clod"]).fails("use one of: claude-code").exits(125);
    project.outside("cd; box init; ls box.toml").fails("holds your home").exits(2);
    assert_has(
        &project.outside("box init; box exec -- touch a; rm box.toml policy.dw").stderr,
        "for any command",
    );
    project.write("requirements.txt", "strands-agents==1.72.0\n");
    for (words, preset) in [("", "strands"), ("gemini", "gemini-cli")] {
        let written =
            project.outside(&format!("box init {words}; cat box.toml; rm box.toml policy.dw")).succeeds();
        assert_has(&written, &format!("presets = [\"dev\", \"{preset}\"]"));
    }
}
