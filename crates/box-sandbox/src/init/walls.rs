//! Landlock and seccomp around the workload, and the proof that every layer holds.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use box_core::paths::{DEVICES, SYSTEM_TREES};
use box_core::view::View;
use landlock::{
    ABI, Access, AccessFs, AccessNet, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError,
    RulesetStatus, Scope, path_beneath_rules,
};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use nix::sys::stat::{Mode, fstat};
use nix::unistd::{getpid, getppid};

use crate::error::During;
use crate::protocol::Plan;
use crate::{SetupError, filter, sys};

/// The newest ABI that the library knows. An older kernel enforces what it has.
const NEWEST: ABI = ABI::V10;

pub fn landlock_abi() -> Result<u32, SetupError> {
    sys::process::landlock_abi().map_err(|errno| SetupError::Landlock(errno.desc().into()))
}

/// Returns the seccomp listener. The standard streams must be in place.
pub(super) fn raise(Plan { stops, view, .. }: &Plan) -> Result<OwnedFd, SetupError> {
    let check = |holds: bool, failure: &str| {
        if holds { Ok(()) } else { Err(SetupError::Unverified(failure.into())) }
    };
    let status = std::fs::read_to_string("/proc/self/status").during("reading /proc/self/status")?;
    let has = |line: &str| status.lines().any(|own| own == line);
    let lacks = |set: &str| has(&format!("Cap{set}:\t{:016x}", 0));
    check(
        ["Inh", "Prm", "Eff", "Amb"].into_iter().all(lacks) && (stops.shares_host || lacks("Bnd")),
        "it has a capability",
    )?;
    check(has("NoNewPrivs:\t1"), "it could gain privileges")?;
    check(has(&format!("NSpid:\t{}", getpid())), "its /proc is not its own")?;

    match landlock(view) {
        Ok(RulesetStatus::NotEnforced) => {
            return Err(SetupError::Landlock("the kernel does not enforce it".into()));
        }
        Ok(_) => {}
        Err(error) => return Err(SetupError::Landlock(error.to_string())),
    }
    check(
        nix::unistd::mkdir(&view.place("/tmp/.box-probe"), Mode::empty()) == Err(Errno::EACCES),
        "Landlock let a change through",
    )?;

    let listener = sys::seccomp::install(&filter::program(*stops, getppid()))
        .map_err(|errno| SetupError::Listener(errno as i32))?;
    // Without the filter, this protocol would be refused with another error.
    let refused = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None);
    check(refused.err() == Some(Errno::EAFNOSUPPORT), "seccomp let a refused call through")?;
    Ok(listener)
}

/// The workload itself may read its own view and write to a few devices, and nothing more: every
/// change and connection is made by the mediator. A call that slipped past it would fail here.
fn landlock(view: &View) -> Result<RulesetStatus, RulesetError> {
    let device = AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev;
    let mut ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST))?
        .handle_access(AccessNet::BindTcp | AccessNet::ConnectTcp)?
        .scope(Scope::from_all(NEWEST))?
        .create()?
        .add_rules(path_beneath_rules(DEVICES, device))?;
    ruleset = match &view.annex {
        None => ruleset
            .add_rules(path_beneath_rules(["/"], AccessFs::from_read(NEWEST)))?
            .add_rules(path_beneath_rules(["/dev"], AccessFs::IoctlDev))?
            .add_rules(path_beneath_rules(["/dev/pts"], device))?,
        // Every open stops, so this is only what the kernel reads to launch a program.
        Some(annex) => {
            let granted = view.mounts.iter().map(|mount| mount.path.clone());
            let trees = SYSTEM_TREES.iter().map(Into::into).chain(granted).chain(view.scratch_trees());
            let trees = trees.chain([annex.binary.clone()]);
            ruleset.add_rules(path_beneath_rules(trees, AccessFs::ReadFile | AccessFs::Execute))?
        }
    };
    // So that `/dev/stdin` opens when it is a host file.
    let stdin = std::io::stdin();
    if is_readable_file(stdin.as_fd()) {
        let rule = PathBeneath::new(stdin.as_fd(), AccessFs::ReadFile);
        // Landlock refuses a rule on an internal file such as a memfd, which it does not restrict.
        let _ = (&mut ruleset).add_rule(rule);
    }
    Ok(ruleset.restrict_self()?.ruleset)
}

fn is_readable_file(fd: BorrowedFd) -> bool {
    let readable = |flags| !OFlag::from_bits_retain(flags).intersects(OFlag::O_WRONLY | OFlag::O_PATH);
    fcntl(fd, FcntlArg::F_GETFL).is_ok_and(readable)
        && fstat(fd).is_ok_and(|stat| matches!(stat.st_mode & libc::S_IFMT, libc::S_IFREG | libc::S_IFIFO))
}
