//! The commands around a run, on a usual input and on ten times that.

use crate::{interleaved, report, startup};

pub fn time() {
    let projects = [(16, 2_000), (196, 20_000)].map(|(rules, files)| {
        let project = startup::project(rules, true);
        project.sh(&format!("mkdir made; for n in $(seq {files}); do echo $n > made/$n; done")).succeeds();
        project
    });
    for command in [
        "policy check",
        "policy show",
        "policy replay",
        "policy learn",
        "diff",
        "log --verify",
        "workflow list",
        "doctor",
    ] {
        println!(" box {command}");
        let script = format!("box --config box.toml {command} > /dev/null");
        let times = interleaved(2, 5, drop, |index| drop(projects[index].outside(&script).succeeds()));
        report(&["20 rules, 2,000 new files", "200 rules, 20,000 new files"], &times);
    }
}
