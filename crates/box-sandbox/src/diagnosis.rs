//! What a host refuses, tried one thing at a time, and the setting that is behind it.

use std::io;

use nix::errno::Errno;
use nix::unistd::ForkResult;

use crate::error::During;
use crate::{SetupError, init, sys};

const APPARMOR: &str = "give box a profile of its own: box doctor --apparmor | sudo tee /etc/apparmor.d/box && \
                        sudo apparmor_parser -r /etc/apparmor.d/box";

/// The host's settings that can stand in the way of namespaces.
#[derive(Clone, Copy, Default)]
struct Settings {
    apparmor_restricts: bool,
    unprivileged_off: bool,
    none_allowed: bool,
    is_filtered: bool,
}

impl Settings {
    fn read() -> Self {
        let is = |name: &str, value: &str| {
            std::fs::read_to_string(format!("/proc/sys/{name}")).is_ok_and(|own| own.trim() == value)
        };
        Self {
            apparmor_restricts: is("kernel/apparmor_restrict_unprivileged_userns", "1"),
            unprivileged_off: is("kernel/unprivileged_userns_clone", "0"),
            none_allowed: is("user/max_user_namespaces", "0"),
            is_filtered: std::fs::read("/proc/self/status")
                .is_ok_and(|status| crate::family::named_field(&status, "Seccomp", 10) == Some(2)),
        }
    }

    /// The cause of a failure in this step, and the fix.
    fn blame(self, step: &str) -> (&'static str, &'static str) {
        let creating = step == init::CREATING;
        if creating && self.none_allowed {
            ("user namespaces are switched off", "sudo sysctl user.max_user_namespaces=15000")
        } else if creating && self.unprivileged_off {
            ("user namespaces are for root alone", "sudo sysctl kernel.unprivileged_userns_clone=1")
        } else if creating && self.is_filtered {
            (
                "a container's seccomp profile refuses user namespaces",
                "give the container a profile that allows them, such as Docker's `--security-opt seccomp=unconfined` or a pod's `seccompProfile: Unconfined`",
            )
        } else if step.ends_with("/proc") {
            (
                "a container masks parts of /proc, so a fresh one is refused",
                "use Docker's `--security-opt systempaths=unconfined`, or a pod's `procMount: Unmasked` with `hostUsers: false`",
            )
        } else if self.apparmor_restricts {
            ("AppArmor restricts user namespaces", APPARMOR)
        } else if creating {
            (
                "the kernel refuses them",
                "raise the sysctls user.max_*_namespaces, and run box outside any chroot",
            )
        } else {
            (
                "a security module refuses what is done in them",
                "let box mount: for a container, use Docker's `--security-opt apparmor=unconfined` or `--security-opt label=disable`",
            )
        }
    }
}

/// For an error from before init had its namespaces.
pub(crate) fn explain(error: SetupError) -> SetupError {
    let SetupError::Step { step, errno } = error else { return error };
    let (cause, fix) = Settings::read().blame(&step);
    SetupError::Namespaces {
        cause: format!("{cause} ({step}: {})", Errno::from_raw(errno).desc()),
        fix: fix.into(),
    }
}

/// Whether a seccomp listener can be had. The caller must have no other thread.
pub fn try_listener() -> Result<(), SetupError> {
    let ForkResult::Parent { child } = sys::process::fork().during("forking")? else {
        let allow = libc::sock_filter {
            code: (libc::BPF_RET | libc::BPF_K) as u16,
            jt: 0,
            jf: 0,
            k: libc::SECCOMP_RET_ALLOW,
        };
        let installed = nix::sys::prctl::set_no_new_privs().and_then(|()| sys::seccomp::install(&[allow]));
        sys::process::exit(installed.map_or_else(|errno| errno as i32, |_| 0))
    };
    match sys::process::wait(Some(child), 0).map_err(io::Error::from).during("waiting for a probe")? {
        Some((_, 0)) => Ok(()),
        ended => Err(SetupError::Listener(ended.map_or(libc::EIO, |(_, status)| libc::WEXITSTATUS(status)))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_refusal_is_put_down_to_its_own_setting() {
        let none = Settings::default();
        let ubuntu = Settings { apparmor_restricts: true, ..none };
        let container = Settings { is_filtered: true, ..ubuntu };
        for (settings, step, expected) in [
            (ubuntu, "mapping the user", "box doctor --apparmor"),
            (ubuntu, "setting up the network", "AppArmor restricts"),
            (container, init::CREATING, "seccomp=unconfined"),
            (container, "mounting /proc", "systempaths=unconfined"),
            (Settings { none_allowed: true, ..container }, init::CREATING, "user.max_user_namespaces"),
            (Settings { unprivileged_off: true, ..none }, init::CREATING, "unprivileged_userns_clone"),
            (none, "making mounts private", "apparmor=unconfined"),
        ] {
            let said = format!("{:?}", settings.blame(step));
            assert!(said.contains(expected), "{step}: {said}");
        }
    }
}
