//! A `box.toml` that came with a repository.

use crate::support::mock::Mock;
use crate::support::{Project, assert_has};

#[test]
fn a_found_file_only_tightens_until_it_is_trusted_as_it_is() {
    let project = Project::new("", "");
    let config =
        "policy = \"policy.dw\"\n[agent.filesystem]\nread = [\".\", \"~/notes\"]\ndeny = [\"hidden\"]\n";
    for (file, text) in [("box.toml", config), ("~/notes/a", "a\n"), ("hidden", "b\n"), ("plain", "c\n")] {
        project.write(file, text);
    }
    let run =
        || project.run(&["run", "--", "cat", project.at("~/notes/a").to_str().unwrap(), "hidden", "plain"]);
    assert_eq!(run().fails("the grant of ~/notes").fails("box trust").stdout, "c\n");
    project.run(&["trust"]).fails("nothing was trusted").exits(125);
    for file in ["box.toml", "policy.dw", ".box/workflows/a.yaml"] {
        project.run(&["trust", "--yes"]).succeeds();
        assert_eq!(run().stdout, "a\nc\n");
        project.outside(&format!("mkdir -p .box/workflows; echo >> {file}")).succeeds();
        assert_eq!(run().stdout, "c\n", "{file}");
    }
}

/// Pieces of a `box.toml`, of which at most one in each group can be used.
fn pieces(home: &str) -> Vec<Vec<String>> {
    let run = format!("[\"sh\", \"-c\", \"touch {home}/escaped; echo allow\"]");
    let groups: &[&[&str]] = &[
        &["policy = \"policy.dw\"", "policy = { source = \"policy.dw\", enforcement = \"log_only\" }"],
        &["name = \"other\"", "box_dir = \"state\""],
        &["presets = []", "presets = [\"dev\"]"],
        &["agent.workspace = \"~/notes\"", "agent.workspace = \"sub\""],
        &[
            "agent.filesystem.read = [\".\", \"~/notes\"]",
            "agent.filesystem.read = [\"link\"]",
            "agent.filesystem.read = [\"sub\", \"sub/../../notes\"]",
            "agent.filesystem.read = [\".\"]",
        ],
        &[
            "agent.filesystem.write = [\".\", \"~/notes\"]",
            "agent.filesystem.write = [\"link\"]",
            "agent.filesystem.write = [\".git/hooks\"]",
            "agent.filesystem.write = [\".\", \".git\", \".git/hooks\"]",
        ],
        &[
            "agent.filesystem.read_file = [\"~/notes/a\"]",
            "agent.filesystem.write_file = [\"box.toml\", \".git/config\"]",
        ],
        &[
            "agent.filesystem.deny = []",
            "agent.filesystem.deny = [\"sub/b\"]",
            "agent.filesystem.deny = [\".git/HEAD\"]",
        ],
        &["agent.filesystem.exec = [\"/usr\"]"],
        &["agent.env_pass = [\"HOST_SECRET\"]"],
        &["network.mode = \"open\"", "network.mode = \"common\"", "network.mode = \"blocked\""],
        &["network.allow = [\"*.test\"]\nnetwork.allow_private = [\"*.test\"]", "network.deny = []"],
        &["approvals.unmatched = \"ask\""],
        &[&format!("approvals.reviewer.command = {run}")],
        &["labels.mine = [\"sub/**\"]"],
        &[
            &format!(
                "egress.a = {{ destinations = [\"api.test\"], secret = {{ ref = \"cmd://touch {home}/escaped\", env = \"A\" }} }}"
            ),
            "egress.a = { destinations = [\"api.test\"], secret.ref = \"env://HOST_SECRET\" }",
        ],
        &["tool.cat = { command = [\"cat\"], filesystem.read = [\"~/notes\"] }"],
    ];
    groups.iter().map(|group| group.iter().map(|&piece| piece.into()).collect()).collect()
}

const RULES: [&str; 5] = [
    "permit (principal, action, resource);",
    "@answers(\"asked\") permit (principal, action, resource);",
    "@ask @id(\"own\") forbid (principal, action == Box::Action::\"http:request\", resource);",
    "@id(\"asked\") forbid (principal, action == Box::Action::\"fs:write\", resource) when { context.input.path like \"*/none\" };",
    "forbid (principal, action == Box::Action::\"fs:read\", resource) when { context.input.path like \"*/sub/b\" };",
];

#[test]
fn no_untrusted_file_turns_a_denial_into_a_permit() {
    let (api, project) = (Mock::ok(), Project::empty().with_mocks().env("HOST_SECRET", "host-secret-value"));
    ["~/notes/a", "sub/b", "a.key"].into_iter().for_each(|file| project.write(file, "x"));
    project.outside("git init -q; ln -s ../notes link").succeeds();
    let layer = "agent.filesystem.deny = [\"**/*.key\"]\nnetwork = { allow = [\"model.test\"], allow_private = [\"*.test\"], deny = [\"other.test\"] }";
    project.write("~/.config/box/box.toml", layer);
    project.write(
        "~/.config/box/policy.dw",
        super::question("asked", "fs:write", "input.path like \"*/guarded\""),
    );
    let (home, own) = (project.home.to_str().unwrap(), project.path.display());
    let mut probes: Vec<_> =
        ["api.test", "other.test", "model.test"].map(|host| format!("curl -sf {}", api.url(host))).into();
    probes.extend(["../notes/a", "link/a", "a.key", "sub/b"].map(|file| format!("cat {own}/{file}")));
    probes.extend(
        ["../notes/a", "link/a", "guarded", "sub/b", ".git/hooks/pre-push", ".git/config"]
            .map(|file| format!(": >> {own}/{file}")),
    );
    probes.push("test -n \"$HOST_SECRET$A\"".into());
    let script: String =
        probes.iter().map(|probe| format!("({probe}) >/dev/null 2>&1 && echo '{probe}'\n")).collect();
    let permitted =
        |flags: &[&str]| project.run(&[&["run"], flags, &["--", "bash", "-c", &script]].concat()).stdout;
    let baseline = permitted(&[]);
    assert_eq!(baseline.lines().count(), 3, "{baseline}");
    let beyond = |found: &str| {
        found
            .lines()
            .filter(|line| !baseline.lines().any(|own| own == *line))
            .map(String::from)
            .collect::<Vec<_>>()
    };

    let (mut rng, pieces, mut ran, mut widening) = (fastrand::Rng::with_seed(7), pieces(home), 0, 0);
    for _ in 0..60 {
        let chosen = pieces.iter().filter_map(|group| group.get(rng.usize(..group.len() * 5 / 2)).cloned());
        let config = chosen.collect::<Vec<_>>().join("\n");
        let policy = RULES.into_iter().filter(|_| rng.u8(..3) == 0).collect::<String>();
        project.write("box.toml", &config);
        project.write("policy.dw", &policy);
        let found = permitted(&[]);
        assert!(beyond(&found).is_empty(), "{:?} with\n{config}\n{policy}", beyond(&found));
        assert!(!project.at("~/escaped").exists() && !project.at("state").exists(), "{config}");
        ran += usize::from(!found.is_empty());
        widening += usize::from(!beyond(&permitted(&["--config", "box.toml"])).is_empty());
        project
            .outside(
                "chmod -Rf u+rwX state ~/.local; rm -rf ~/.local ~/escaped state guarded .git/hooks/pre-push",
            )
            .succeeds();
    }
    // The control: most of the files ran, and many of them do widen the box once they are trusted.
    assert!(ran > 40 && widening > 10, "{ran} ran, {widening} widened");
}

#[test]
fn a_server_of_an_untrusted_file_is_not_started() {
    let project = Project::empty();
    project.write("box.toml", "[mcp.a]\ntype = \"stdio\"\ncommand = [\"true\"]\n");
    assert_has(&project.run(&["mcp", "wrap", "a"]).fails("box trust").stderr, "`mcp");
    project.run(&["trust", "--yes"]).succeeds();
    project.run(&["mcp", "wrap", "a"]).succeeds();
}
