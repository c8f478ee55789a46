//! The user's own `.env` files and private keys.

use crate::support::terminal::Terminal;
use crate::support::{Project, assert_has, eventually};

const KEY: &str = "-----BEGIN PRIVATE KEY-----\n";
const RULE: &str = "[policy: dev.secrets]";

#[test]
fn they_are_asked_about_by_every_route_and_others_are_not() {
    let project = Project::empty();
    let (own, others) = (
        [".env", "app/.env.local", "id_ed25519", "tls.pem"],
        [".env.example", "node_modules/a/test.key", "tracked.env"],
    );
    own.iter().chain(&others).for_each(|file| project.write(file, KEY));
    project.write("ca.pem", "-----BEGIN CERTIFICATE-----\n");
    project.outside("git init -q; git add tracked.env").succeeds();
    for file in own {
        for script in [
            "cat F",
            "echo x >> F",
            "mv F copy",
            "ln F copy",
            "ln -sf F link; cat link",
            "touch new; mv new F",
        ] {
            let _ = project.dev(&script.replace('F', file)).fails(RULE).fails("nobody to ask");
        }
        assert_eq!(project.read(file), KEY);
    }
    let _ = project.dev("mv app node_modules").fails(RULE);
    let _ = project.dev("chmod 600 .env; touch -c .env || :; cat .env").fails(RULE);
    let _ = project
        .dev("git update-index --add --cacheinfo 100644,$(git hash-object -w ca.pem),.env; cat .env")
        .fails(RULE);
    let _ = project.dev("rm tls.pem; echo x > tls.pem").fails(RULE);
    project.outside("echo A=real > local.cfg; ln -s local.cfg .env.local").succeeds();
    let _ = project.dev("cat .env.local").fails(RULE);
    for file in others.into_iter().chain(["ca.pem"]) {
        project.dev(&format!("cat {file}; echo x >> {file}; cat {file}")).succeeds();
        project.dev(&format!("cat {file}")).succeeds();
    }
}

#[test]
fn one_that_is_made_in_the_box_is_its_own_until_the_user_fills_it_in() {
    let project = Project::empty();
    project.dev("echo A= > .env; cat .env; ssh-keygen -q -t ed25519 -N '' -f id_ed25519; echo B= > t; mv t b.env; sed -i s/B/C/ b.env").succeeds();
    project.dev("mkdir d; mv b.env d; cat .env id_ed25519 d/b.env; echo more >> .env; cat .env").succeeds();
    project.outside("echo A=real >> .env").succeeds();
    let _ = project.dev("cat .env").fails(RULE);

    let markers = || project.box_dir().join("private/made").read_dir().unwrap().count();
    let (before, mut run) =
        (markers(), project.start(&["exec", "--", "bash", "-c", "echo A= > c.env; read; cat c.env"]));
    eventually("it has been written", || markers() > before);
    project.write("c.env", "A=real");
    run.send("");
    let _ = run.finish().fails(RULE);
}

#[test]
fn an_answer_or_a_grant_of_its_name_allows_it_and_no_more() {
    let project = Project::empty();
    project.write(".env", "A=real\n");
    let mut terminal = Terminal::new(&project);
    terminal.enter("box exec -- sh -c 'echo B=1 >> .env'; echo status $?");
    assert_has(&terminal.await_screen("Your answer, then Enter: "), "~/project/.env");
    terminal.press("y\r");
    terminal.expect("status 0");
    let _ = project.dev("cat .env").fails(RULE);
    let granted = |flag, script| project.run(&["exec", flag, ".env", "--", "sh", "-c", script]);
    assert_eq!(granted("--read", "cat .env").succeeds(), "A=real\nB=1\n");
    let _ = granted("--read", "echo >> .env").fails(RULE);
    granted("--write", "echo >> .env").succeeds();
    let _ = project.dev("cat .env").fails(RULE);
}
