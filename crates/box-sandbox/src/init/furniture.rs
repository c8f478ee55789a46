//! The files that are written for one sandbox: its users, its resolver, its certificates and its aliases.

use std::path::Path;

use box_core::host::SANDBOX_ADDRESS;
use box_core::paths::BOX_MOUNT;
use nix::unistd::{getgid, getuid};

use super::tree::Tree;
use super::{ALIASES, BINARY, CA_CERTIFICATE, JAVA_TRUST_STORE};
use crate::SetupError;
use crate::error::During;
use crate::protocol::Plan;

/// Below [`BOX_MOUNT`]: the system's roots, and the gateway's.
pub(super) const SYSTEM_ROOTS: &str = "system.pem";

pub(super) fn write(tree: &Tree, plan: &Plan) -> Result<(), SetupError> {
    let (uid, gid) = (getuid(), getgid());
    let hostname = nix::unistd::gethostname().during("reading the host name")?;
    let hostname = hostname.to_string_lossy();
    let field = |text: &str| text.replace([':', '\n'], "_");
    let (user, home) = (field(&plan.program.user), field(&plan.view.own_home().to_string_lossy()));
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    let mut passwd = format!("{user}:x:{uid}:{gid}:{user}:{home}:{shell}\n");
    let mut group = format!("{user}:x:{gid}:\n");
    for (name, id) in [("root", 0), ("nobody", 65534)] {
        passwd += &format!("{name}:x:{id}:{id}::/:/bin/false\n");
        group += &format!("{name}:x:{id}:\n");
    }
    tree.write("/etc/passwd", &passwd)?;
    tree.write("/etc/group", &group)?;
    tree.write("/etc/hosts", format!("127.0.0.1 localhost {hostname}\n::1 localhost\n"))?;
    // With no network of its own it has no UDP.
    let options = if plan.view.annex.is_some() { "options use-vc\n" } else { "" };
    tree.write("/etc/resolv.conf", format!("nameserver {SANDBOX_ADDRESS}\n{options}"))?;
    tree.write("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n")?;

    plan.view.files.iter().try_for_each(|(path, text)| tree.write(path, text).map(drop))?;

    let own = Path::new(BOX_MOUNT);
    tree.write(own.join(CA_CERTIFICATE), &plan.anchors.pem)?;
    tree.write(own.join(JAVA_TRUST_STORE), &plan.anchors.jks)?;
    // Chromium reads neither a variable nor the system's roots.
    let first: String = plan.anchors.pem.lines().skip(1).take_while(|line| !line.starts_with('-')).collect();
    for browser in ["/etc/chromium", "/etc/opt/chrome"].into_iter().filter(|_| !plan.view.files.is_empty()) {
        tree.write(
            format!("{browser}/policies/managed/box.json"),
            format!(r#"{{"CACertificates": ["{first}"]}}"#),
        )?;
    }
    for alias in plan.aliases.iter().map(String::as_str).chain([BINARY]) {
        tree.link(own.join(ALIASES).join(alias), plan.view.place(own.join(BINARY)))?;
    }
    Ok(())
}
