//! `box doctor`: tries each thing that a sandbox needs of this host.

use std::fmt;
use std::path::Path;
use std::process::{Command, Stdio};

use box_core::config::{Containment, FILE_NAME};
use box_core::text::printable;
use box_sandbox::{SetupError, Starting, diagnosis};
use serde::Serialize;

use crate::error::{During, Error};
use crate::output::{print, print_each};

const PROFILE: &str = include_str!("../../../deploy/apparmor/box");
const NO_CGROUP: &str = "no cgroup v2 is delegated, so a watchdog looks every 100 ms, and a run can overshoot for that long\n  \
                         fix: start box under `systemd-run --user --scope`, or in a service with Delegate=yes and DelegateSubgroup=main";

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    works: bool,
    detail: String,
    fix: Option<String>,
}

impl Finding {
    fn new(check: &'static str, outcome: Result<String, impl ToString>) -> Self {
        let (works, text) = (outcome.is_ok(), outcome.unwrap_or_else(|error| error.to_string()));
        let (detail, fix) =
            text.split_once("\n  fix: ").map_or((&*text, None), |(detail, fix)| (detail, Some(fix.into())));
        Self { check, works, detail: detail.into(), fix }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:<4}{:<17}{}",
            if self.works { "ok" } else { "no" },
            self.check,
            printable(&self.detail)
        )?;
        self.fix.iter().try_for_each(|fix| write!(f, "\n{:21}fix: {}", "", printable(fix)))
    }
}

/// Exits with 1 if no mode works.
pub fn examine(json: bool) -> Result<u8, Error> {
    let namespaces = Starting::new(Containment::Namespaces).and_then(Starting::ready).map(drop);
    let falls_back = matches!(namespaces, Err(SetupError::Namespaces { .. }));
    let mut findings = vec![
        Finding::new("Landlock", box_sandbox::landlock_abi().map(|abi| format!("ABI {abi}"))),
        Finding::new("seccomp listener", diagnosis::try_listener().map(|()| "one can be had".into())),
        Finding::new(
            "namespaces",
            namespaces.map(|()| "with a fresh /proc and a network of their own".into()),
        ),
        Finding::new(
            "cgroup",
            box_sandbox::has_delegated_cgroup()
                .then(|| "version 2 enforces `[limits]`".into())
                .ok_or(NO_CGROUP),
        ),
    ];
    let directory = tempfile::tempdir().during("cannot create a directory to try a box in")?;
    if !falls_back {
        findings.push(Finding::new("namespaces mode", try_box(directory.path(), Containment::Namespaces)?));
    }
    findings.push(Finding::new("landlock mode", try_box(directory.path(), Containment::Landlock)?));
    let auto = findings.iter().find(|own| own.check.ends_with(" mode")).filter(|own| own.works);
    let auto = Finding::new("auto", auto.map(|own| format!("picks {}", own.check)).ok_or("a run is refused"));
    let status = (!auto.works).into();
    findings.push(auto);
    print_each(&findings, json).map(|()| status)
}

/// Runs a real box, with none of the user's files.
fn try_box(directory: &Path, mode: Containment) -> Result<Result<String, String>, Error> {
    let project = directory.join(mode.name());
    let config = format!("[containment]\nmode = \"{}\"\n", mode.name());
    let ran = std::fs::create_dir(&project)
        .and_then(|()| std::fs::write(project.join(FILE_NAME), config))
        .and_then(|()| {
            Command::new(std::env::current_exe()?)
                .args([
                    "exec",
                    "--quiet",
                    "--config",
                    FILE_NAME,
                    "--",
                    "/bin/sh",
                    "-c",
                    ": > \"${TMPDIR:-/tmp}/probe\"",
                ])
                .env_clear()
                .env("HOME", directory)
                .current_dir(&project)
                .stdin(Stdio::null())
                .output()
        });
    let ran = ran.during("cannot try a box")?;
    let said = String::from_utf8_lossy(&ran.stderr);
    Ok(if ran.status.success() {
        Ok("a sandbox has run".into())
    } else {
        Err(said.trim().trim_start_matches("box: error: ").into())
    })
}

pub fn profile() -> Result<(), Error> {
    let binary = std::env::current_exe().during("cannot find this binary")?;
    // Anything else could be a pattern, or end the name.
    let is_plain = |path: &&str| path.chars().all(|c| c.is_alphanumeric() || "/._-+ ".contains(c));
    let path = binary.to_str().filter(is_plain).ok_or_else(|| Error::OddPath(binary.clone()))?;
    print(PROFILE.replace("/usr/local/bin/box", path).trim_end())
}
