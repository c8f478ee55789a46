//! The decision loop, in this process, beside Dogwood's durable engine.

use std::sync::Arc;
use std::time::Instant;

use box_core::config::{Caller, Config, Overrides, Sources};
use box_core::host::Host;
use box_core::policy::schema_files;
use box_core::workbench::Player;
use box_core::{EventLog, FileOperation, HttpRequest, Outcome, Request, Standing};
use dogwood_language::{Event, Value};
use dogwood_local_engine::DurableTemporalEngine;

use crate::support::processes::supervisor_of;
use crate::support::{Project, eventually};
use crate::{interleaved, memory, report, startup};

fn load(project: &Project) -> (Config, Sources) {
    let mut caller = Caller::current().unwrap();
    caller.cwd = project.path.clone();
    project.write("box.toml", format!("box_dir = \"../state\"\n{}", project.read("box.toml")));
    project.directory("../state/private");
    let sources = Sources::read(Some(&project.at("box.toml")), &caller).unwrap();
    (Config::load(&sources, &caller, &Overrides::default()).unwrap(), sources)
}

fn player(config: &Config, sources: &Sources) -> Player {
    let (log, _) = EventLog::open(config.load_policy(sources).unwrap(), config).unwrap();
    Player::new(&Arc::new(log), config, "agent", "bench")
}

/// The median, over five rounds, of the microseconds that one of `count` steps takes.
fn each(count: usize, mut step: impl FnMut(usize)) -> f64 {
    let mut rounds = [0, 1, 2, 3, 4].map(|round| {
        let start = Instant::now();
        (round * count..(round + 1) * count).for_each(&mut step);
        start.elapsed().as_secs_f64() * 1e6 / count as f64
    });
    rounds.sort_by(f64::total_cmp);
    rounds[2]
}

/// Each is a read of a file that has not been seen before, with its response.
pub fn files() {
    let project = startup::project(16, true);
    let (config, sources) = load(&project);
    let Player { actor, rules } = player(&config, &sources);
    let paths: Vec<_> = (0..1_000_000).map(|n| project.at(&format!("src/{}/file-{n}.rs", n % 97))).collect();
    let ours = each(200_000, |n| {
        let permit = actor.decide(rules.request(FileOperation::ReadContent, &paths[n]).unwrap());
        permit.unwrap().finish(Outcome::DescriptorIssued).unwrap();
    });

    let [actions, events] = schema_files(&config.label_names(), &Default::default());
    let mut durable = DurableTemporalEngine::open(project.at("durable.redb"), 1000).unwrap();
    durable.install(&sources.policy.unwrap().text, &actions, Some(&events), None).unwrap();
    let theirs = each(1000, |n| {
        let text = |text: &str| Value::String(text.into());
        let input = [
            ("path", text(&paths[n].to_string_lossy())),
            ("operation", Value::Entity { ty: "Box::FsReadOperation".into(), id: "read_content".into() }),
            ("labels", Value::Object([("customer".into(), Value::Bool(false))].into())),
            ("run", text("bench")),
            ("source", text("agent")),
        ];
        let input = Value::Object(input.map(|(name, value)| (name.into(), value)).into());
        let event = Event::builder_for(&["Box", "Action"], "fs:read", "request");
        let event = event.principal_for("Box::Agent", "self").resource_for("Box::Resource", "unused");
        durable
            .submit(event.logged_field("input", input.clone()).request_context_field("input", input))
            .unwrap();
    });
    println!("  DurableTemporalEngine, the request alone  {theirs:>8.2} µs");
    println!(
        "  box, with its grant and response          {ours:>8.2} µs  {:.0} times as many",
        theirs / ours
    );
}

/// The events are held in memory, as for `box policy test`, since storing each takes one sync whatever the history.
pub fn growth() {
    let past = |fields: &str| format!("Box::Action::\"http:request\"::response{{ {fields} }}");
    for (name, condition) in [
        ("formerly", format!("formerly within 24h {}", past("output.status: 200"))),
        ("formerly, by path", format!("formerly within 24h {}", past("input.path: context.input.path"))),
        ("since", format!("!{} since within 24h {}", past("output.status: 500"), past("output.status: 200"))),
        ("count", format!("count_within(24h, {}) >= 9", past("output.status: 200"))),
        ("sum", format!("sum_within(n, 24h, {}) > 9", past("input.body_bytes: n"))),
    ] {
        let rule = format!(
            "permit (principal, action == Box::Action::\"http:request\", resource) when {{ context.input.method == \"PUT\" }} when temporal {{ {condition} }};"
        );
        let (config, sources) = load(&Project::new("", &rule));
        let log = Arc::new(EventLog::preview(config.load_policy(&sources).unwrap(), &config).unwrap());
        let (actor, host) =
            (Player::new(&log, &config, "agent", "bench").actor, Host::parse("api.test").unwrap());
        let request = |method, n: usize| {
            Request::http(&HttpRequest {
                host: &host,
                port: 443,
                method,
                path: &format!("/{n}"),
                query: "",
                body_bytes: 1,
                intercepted: true,
            })
        };
        let times = [0..1000, 1000..1_000_000].map(|events| {
            for n in events {
                let permit = actor.decide(request("POST", n).with_standing(Standing::Granted("bench")));
                permit.unwrap().finish(Outcome::Status(200)).unwrap();
            }
            each(20_000, |n| actor.decide(request("PUT", n % 1000)).unwrap().finish(Outcome::Failed).unwrap())
        });
        println!(
            "  {name:<18} {:.2} µs at a thousand events, {:.2} at a million  {:.2}x",
            times[0],
            times[1],
            times[1] / times[0]
        );
    }
}

/// Through a real supervisor, with each event stored.
pub fn stored() {
    let counted = r#"forbid (principal, action == Box::Action::"fs:delete", resource)
        when temporal { count_within(24h, Box::Action::"fs:write"::response{}) > 9000000 };"#;
    let project = Project::new("", counted);
    let mut run = project.start_exec(&[
        "bash",
        "-c",
        "while read n; do for ((; n; n--)); do : > file; done; echo; done",
    ]);
    for count in [1000, 99_000] {
        let start = Instant::now();
        run.send(&count.to_string());
        run.line();
        let resident = memory(supervisor_of(&run), "VmRSS");
        println!(
            "  {count} more counted writes: {:.0} µs each, in {resident:.1} MiB",
            start.elapsed().as_secs_f64() * 1e6 / f64::from(count)
        );
    }
    run.finish().succeeds();
    let start = Instant::now();
    project.sh("rm file").succeeds();
    println!("  the next run, which opens them all: {:.0} ms", start.elapsed().as_secs_f64() * 1e3);
}

/// Other work in a box, while none, one and a thousand of its requests wait for an answer.
pub fn questions() {
    let rule = r#"@ask forbid (principal, action == Box::Action::"fs:write", resource)
        when { context.input.path like "*/guarded/*" };"#;
    let mut boxes = [0, 1, 1000].map(|count| {
        let project = Project::new("[approvals]\nwait = true\n", rule);
        project.directory("guarded");
        let askers = format!(
            "import threading\nfor n in range({count}): threading.Thread(target=open, args=[f'guarded/{{n}}', 'w']).start()\nprint(flush=True); input()"
        );
        let mut waiting = project.start_exec(&["python3", "-c", &askers]);
        let pending = || project.run(&["approve", "--json", "--config", "box.toml"]).stdout.lines().count();
        waiting.line();
        eventually("all are pending", || pending() == count);
        let work = project.start_exec(&["bash", "-c", "while read; do for n in {1..2000}; do : > file$n; done; echo; done"]);
        (work, waiting, project)
    });
    let times = interleaved(3, 30, drop, |index| {
        boxes[index].0.send("");
        boxes[index].0.line();
    });
    report(&["2,000 writes", "beside one question", "beside 1,000 questions"], &times);
    let [none, _, many] = boxes.each_ref().map(|(_, first, _)| memory(supervisor_of(first), "VmRSS"));
    println!("  the supervisor takes {none:.1} MiB with none, and {many:.1} with 1,000");
}
