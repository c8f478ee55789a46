//! Where secrets come from, and their renewal.

use super::{TOKEN, curl, networked};
use crate::support::mock::{Mock, NETWORK, reply};
use crate::support::{Project, assert_has, eventually};

fn route(api: &Mock, reference: &str) -> String {
    format!(
        "{NETWORK}[egress.api]\ndestinations = [\"api.test:{}\"]\nsecret.ref = \"{reference}\"\nsecret.env = \"KEY\"\n",
        api.port
    )
}

/// Makes a request for each line of input, and prints the reply.
fn asker(project: &Project, api: &Mock) -> impl FnMut() -> String + use<> {
    let request = format!("curl -s -d body -H \"Authorization: Bearer $KEY\" {}", api.url("api.test"));
    let mut run = project.start_exec(&["bash", "-c", &format!("while read _; do {request}; done")]);
    move || {
        run.send("");
        run.line()
    }
}

fn last_sent(api: &Mock) -> String {
    api.seen().pop().unwrap().header("authorization").replace("Bearer ", "")
}

#[test]
fn a_file_is_read_as_it_was_saved_and_again_when_it_changes() {
    let api = Mock::new(|_| reply(200, format!("{TOKEN} rotated-token\n")));
    let project = networked(&route(&api, "file://~/keys/token"), "");
    project.sh("true").fails("the secret's file cannot be used").exits(125);
    for (content, cause) in
        [(&b" \n"[..], "blank"), (b"one\ntwo\n", "more than one line"), (b"\xff\xfes\0k\0", "not UTF-8")]
    {
        project.write("~/keys/token", content);
        project.sh("true").fails(cause).exits(125);
    }
    project.write("~/keys/token", format!("\u{feff}{TOKEN}\r\n"));
    let mut ask = asker(&project, &api);
    assert_eq!((ask(), last_sent(&api)), ("[REDACTED] rotated-token".into(), TOKEN.into()));
    project.write("~/keys/token", "rotated-token");
    eventually("the new token is used", || ask() == "[REDACTED] [REDACTED]");
    assert_eq!(last_sent(&api), "rotated-token");
}

#[test]
fn a_secrets_file_is_hidden_inside_a_read_grant() {
    let api = Mock::ok();
    let project = networked(&route(&api, "file://~/keys/token"), "");
    project.write("~/keys/token", TOKEN);
    project.write("~/keys/other", "other");
    let read = |file: &str| {
        project.run(&[
            "exec",
            "--config",
            "box.toml",
            "--read",
            "~/keys",
            "--",
            "cat",
            &format!("../keys/{file}"),
        ])
    };
    assert_eq!(read("other").succeeds(), "other");
    read("token").fails("Permission denied").exits(1);
}

#[test]
fn a_source_that_a_sandbox_could_change_is_a_load_error() {
    let (api, project) = (Mock::ok(), networked("", ""));
    for directory in [".", "~/outside"] {
        project.write(&format!("{directory}/token"), TOKEN);
        project.script(&format!("{directory}/mint"), &format!("#!/bin/sh\necho {TOKEN}\n"));
    }
    project.outside("ln -s ~/outside/token link; ln -s ~/project/mint ~/outside/link").succeeds();
    for reference in [
        "file://token",
        "file://link",
        "cmd://./mint",
        "cmd://sh ./mint",
        "cmd://~/outside/link",
        "cmd://sh -c 'true;sh ~/project/mint'",
        "cmd://sh -c '. ${HOME}/project/mint'",
    ] {
        project.configure(&route(&api, reference), "");
        project.sh("true").fails("is where a sandbox can change it").exits(125);
    }
    for reference in ["file://~/outside/token", "cmd://sh ../outside/mint"] {
        project.configure(&route(&api, reference), "");
        project.sh("true").succeeds();
        let flagged = project.run(&["exec", "--config", "box.toml", "--write", "~/outside", "--", "true"]);
        flagged.fails("is where a sandbox can change it").exits(125);
    }

    // Nor does the command find what a sandbox has left on its PATH.
    project.script("bin/cat", "#!/bin/sh\necho planted\n");
    project.configure(&route(&api, "cmd://sh -c 'cat $HOME/outside/token'"), "");
    let request = format!("curl -sf -H \"Authorization: Bearer $KEY\" {}", api.url("api.test"));
    project.write("request", request);
    project.outside("PATH=$PWD/bin:bin:$PATH box exec --config box.toml -- sh request").succeeds();
    assert_eq!(last_sent(&api), TOKEN);
}

/// A command that prints `format` with the number of its run in it.
fn minting(api: &Mock, format: &str, extra: &str) -> Project {
    let project = networked(&(route(api, "cmd://~/mint") + extra), "");
    project.script("~/mint", &format!("#!/bin/sh\necho >> ~/runs; printf '{format}' $(wc -l < ~/runs)\n"));
    project
}

#[test]
fn a_command_is_run_again_only_when_its_secret_has_expired() {
    for (format, extra, expires) in [
        ("token-%s", "", false),
        (r#"{"access_token": "token-%s", "expires_in": 3600}"#, "", false),
        (r#"{"access_token": "token-%s", "expires_in": 0.2}"#, "", true),
        (r#"{"token": "token-%s", "expires_at": "2001-01-01T00:00:00Z"}"#, "", true),
        ("token-%s", "secret.ttl = \"100ms\"\n", true),
    ] {
        let api = Mock::ok();
        let project = minting(&api, format, extra);
        let mut ask = asker(&project, &api);
        ask();
        std::thread::sleep(std::time::Duration::from_millis(200));
        assert_eq!(ask(), "ok");
        assert!(last_sent(&api).starts_with("token-"));
        assert_eq!(last_sent(&api) != "token-1", expires, "{format}");
    }
}

#[test]
fn a_rejected_secret_is_renewed_without_the_client_noticing() {
    let api = Mock::new(|request| match request.header("authorization") {
        "Bearer token-1" => reply(401, "expired\n"),
        _ => reply(200, "ok\n"),
    });
    let project = minting(&api, "token-%s", "");
    let mut ask = asker(&project, &api);
    assert_eq!([ask(), ask()], ["ok"; 2]);
    let seen: Vec<_> =
        api.seen().iter().map(|own| format!("{} {}", own.header("authorization"), own.body.len())).collect();
    assert_eq!(seen, ["Bearer token-1 4", "Bearer token-2 4", "Bearer token-2 4"]);
}

#[test]
fn a_command_that_fails_sends_nothing_and_shows_none_of_its_output() {
    let api = Mock::ok();
    let project = networked(&(route(&api, "cmd://~/mint") + "secret.ttl = \"0s\"\n"), "");
    project.script("~/mint", &format!("#!/bin/sh\necho {TOKEN} | tee /dev/stderr; test ! -e ~/broken\n"));
    let mut ask = asker(&project, &api);
    assert_eq!(ask(), "ok");
    project.write("~/broken", "");
    let refusal = ask();
    assert_has(&refusal, "the secret's command failed (exit status: 1)");
    let start = project.sh("true").fails("the secret's command failed");
    assert!(!refusal.contains(TOKEN) && !start.stderr.contains(TOKEN));
    assert_eq!(api.seen().len(), 1);
}

#[test]
fn aws_keys_come_from_the_environment_a_process_or_the_command_line() {
    let api = Mock::ok();
    let keys = |id| {
        format!(
            "#!/bin/sh\necho '{{\"Version\": 1, \"AccessKeyId\": \"{id}\", \"SecretAccessKey\": \"key\"}}'\n"
        )
    };
    let project =
        networked("", "").env("AWS_ACCESS_KEY_ID", "EXPORTED").env("AWS_SECRET_ACCESS_KEY", "exported-key");
    project.script("~/bin/process", &keys("PROCESS"));
    project.script("~/bin/aws", &keys("ROLE"));
    let config = "[profile process]\ncredential_process = process --any\n[profile role]\nrole_arn = arn\nsource_profile = process\n";
    project.write("~/.aws/config", config);
    let signed = format!(
        "--aws-sigv4 aws:amz:us-west-2:sqs -u $AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY {}",
        api.url("api.test")
    );
    project.write("request", format!("env; curl -sf {signed}"));
    let configure = |profile: &str| {
        let table = format!(
            "[egress.aws]\ndestinations = [\"api.test:{}\"]\nsecret.ref = \"aws://{profile}\"\n",
            api.port
        );
        project.configure(&format!("{NETWORK}{table}[agent]\nenv_pass = [\"AWS_SECRET_ACCESS_KEY\"]\n"), "");
    };
    for (profile, id) in [("", "EXPORTED"), ("process", "PROCESS"), ("role", "ROLE")] {
        configure(profile);
        let printed = project.outside("PATH=~/bin:$PATH box exec --config box.toml -- sh request").succeeds();
        assert!(!printed.contains("exported-key"));
        assert_has(&last_sent(&api), &format!("Credential={id}/"));
        assert_has(&last_sent(&api), "/us-west-2/sqs/aws4_request");
    }
    configure("");
    assert_has(&curl(&project, &api.url("api.test")), "its service and region are unknown");
    let long = format!(
        "-H 'Authorization: AWS4-HMAC-SHA256 Credential=a/b/c/d/e' {}/?a={}",
        api.url("api.test"),
        ",".repeat(25_000)
    );
    assert_has(&curl(&project, &long), "its target is over 16 KiB");
    configure("absent");
    project.sh("true").fails("there is no AWS profile `absent`").exits(125);
}
