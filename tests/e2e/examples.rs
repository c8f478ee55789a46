//! The boxes in examples/.

use crate::support::{Project, assert_has};

#[test]
fn the_quickstart_shows_a_permit_a_denial_and_a_history_rule() {
    let project = Project::empty();
    for file in [
        "box.toml",
        "policy.dw",
        "project/agent.sh",
        "project/salaries.csv",
        "project/customer-data/accounts.csv",
    ] {
        let source = format!("{}/../../examples/quickstart/{file}", env!("CARGO_MANIFEST_DIR"));
        project.write(&format!("examples/quickstart/{file}"), std::fs::read(source).unwrap());
    }
    project.directory("examples/quickstart/project/outbox");
    for _ in 0..2 {
        let ran = project.run(&["run", "--config", "examples/quickstart/box.toml"]);
        assert_has(&ran.stderr, "[policy: no_salaries]: Salaries are not for agents.");
        assert_has(&ran.stderr, "[policy: no_outbox_after_customer_data]");
        let output = ran.succeeds();
        let results: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("   ")).collect();
        assert_eq!(results, ["written", "refused", "read", "refused"]);
    }
}
