//! The system's and the user's files.

use crate::policy::{ask, command, forbid, shell};
use crate::support::mock::{Mock, NETWORK};
use crate::support::{Project, assert_has, eventually};

fn no_file(name: &str) -> String {
    forbid(name, "fs:write", &format!("when {{ context.input.path like \"*/{name}\" }}"))
}

#[test]
fn both_layers_bind_a_box_whatever_its_own_files_say() {
    let project = Project::new("", "permit (principal, action, resource);");
    project.write("~/etc/box/policy.dw", no_file("system"));
    project.write("~/.config/box/policy.dw", no_file("user"));
    project.write("~/.config/box/box.toml", "[agent.filesystem]\ndeny = [\"**/*.key\"]\n");
    project.write("a.key", "secret");
    let with_system = |line: &str| {
        let copy = "cp -rP /etc/{passwd,group,alternatives,ld.so.cache} ~/etc && mount --bind ~/etc /etc";
        project.outside(&format!("unshare -rm bash -c '{copy} && exec unshare --map-user=7 --map-group=7 box --config box.toml {line}'"))
    };
    for key in ["policy = \"policy.dw\"", "policy = { source = \"policy.dw\", enforcement = \"log_only\" }"] {
        project.write("box.toml", format!("{key}\n[agent.filesystem]\nread = [\".\"]\nwrite = [\".\"]\n"));
        let ran = with_system("exec -- sh -c \"touch system user free; cat a.key\"");
        assert_eq!(ran.fails("[policy: system]").fails("[policy: user]").stdout, "");
        assert_eq!(project.outside("ls system user free; rm free").stdout, "free\n");
    }
    let shown = with_system("policy show").succeeds();
    assert_has(&shown, "/etc/box/policy.dw");
    assert_has(&shown, ".config/box/policy.dw");
    project.sh("touch system").succeeds();
}

#[test]
fn a_layers_network_cannot_be_loosened_below() {
    let api = Mock::ok();
    let own = "[network]\nmode = \"open\"\nallow = [\"other.test\"]\nallow_private = [\"*.test\"]\n";
    let project = Project::new(own, "").with_mocks();
    let reached = || {
        ["api.test", "other.test"]
            .map(|host| project.sh(&format!("curl -sf {}", api.url(host))).status == Some(0))
    };
    assert_eq!(reached(), [true, true]);
    project.write("~/.config/box/box.toml", "[network]\nmode = \"blocked\"\ndeny = [\"other.test\"]\n");
    assert_eq!(reached(), [false, false]);
    assert_has(&project.sh("true").stderr, "`network.mode` is ignored");
}

#[test]
fn a_layers_mistake_stops_the_run() {
    let project = Project::new("[labels]\nmine = [\"a\"]\n", "");
    for (text, cause) in [
        ("[netwrok]\nmode = \"blocked\"", "netwrok"),
        ("[network]\ndenny = []", "denny"),
        ("name = \"a\"", "cannot be set for every box"),
        ("[labels]\nmine = [\"b\"]", "has a label `mine` already"),
    ] {
        project.write("~/.config/box/box.toml", text);
        project.sh("true").fails(cause).exits(125);
    }
    project.write("~/.config/box/box.toml", "");
    project.sh("true").succeeds();
}

#[test]
fn an_edit_to_a_layer_applies_live_and_keeps_the_other_rules() {
    let project = Project::new(NETWORK, &no_file("own"));
    project.write("~/.config/box/policy.dw", no_file("first"));
    let shell = &mut shell(&project);
    assert_eq!(ask(shell, "touch second"), "");
    project.write("~/.config/box/policy.dw", no_file("first") + &*no_file("second"));
    eventually("it applies", || ask(shell, "touch second").contains("denied"));
    assert_eq!(ask(shell, "touch own first free").matches("[policy: ").count(), 2);
    assert_has(&command(&project, "policy check").succeeds(), "4 rules");
}
