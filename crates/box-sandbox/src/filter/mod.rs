//! The seccomp filter, as data: which calls stop for the mediator, and which are refused.

mod compile;
mod shared;

use libc::*;
use serde::{Deserialize, Serialize};

use self::compile::{Rule, Test, Verdict};

/// The optional stops. Changes, launches and connections always stop.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Stops {
    pub reads: bool,
    pub listings: bool,
    pub exits: bool,
    /// Whether it has no namespaces, and so shares the host's network and processes.
    pub shares_host: bool,
    /// Whether Landlock is too old to keep its signals in.
    pub signals: bool,
}

/// `libc` lacks this on AArch64. Numbers this high are the same everywhere.
pub(crate) const SYS_FCHMODAT2: c_long = 452;

// From asm-generic/socket.h; `libc` has no binding for it.
const SO_ZEROCOPY: c_int = 60;

/// `mseal`. Later calls, such as `setxattrat`, are not mediated and so appear not to exist.
const HIGHEST_KNOWN: c_long = 462;

const ALWAYS_STOPPED: &[c_long] = &[
    SYS_openat2,
    SYS_mkdirat,
    SYS_mknodat,
    SYS_unlinkat,
    SYS_renameat2,
    SYS_linkat,
    SYS_symlinkat,
    SYS_fchmod,
    SYS_fchmodat,
    SYS_FCHMODAT2,
    SYS_fchown,
    SYS_fchownat,
    SYS_utimensat,
    SYS_setxattr,
    SYS_lsetxattr,
    SYS_fsetxattr,
    SYS_removexattr,
    SYS_lremovexattr,
    SYS_fremovexattr,
    SYS_truncate,
    SYS_ftruncate,
    SYS_execve,
    SYS_execveat,
    SYS_connect,
    SYS_bind,
    SYS_RENAMEAT,
    // The C library's first call in a new program, where a launch is checked before any of its code runs.
    SYS_set_tid_address,
];

#[cfg(target_arch = "x86_64")]
pub(crate) const SYS_RENAMEAT: c_long = SYS_renameat;
#[cfg(target_arch = "aarch64")]
pub(crate) const SYS_RENAMEAT: c_long = 38;

#[cfg(target_arch = "x86_64")]
const OLDER_STOPPED: &[c_long] = &[
    SYS_creat,
    SYS_mkdir,
    SYS_mknod,
    SYS_unlink,
    SYS_rmdir,
    SYS_rename,
    SYS_link,
    SYS_symlink,
    SYS_chmod,
    SYS_chown,
    SYS_lchown,
    SYS_utime,
    SYS_utimes,
    SYS_futimesat,
];
#[cfg(target_arch = "aarch64")]
const OLDER_STOPPED: &[c_long] = &[];

/// Each open call, with the argument that holds its flags.
#[cfg(target_arch = "x86_64")]
const OPENS: &[(c_long, u32)] = &[(SYS_open, 1), (SYS_openat, 2)];
#[cfg(target_arch = "aarch64")]
const OPENS: &[(c_long, u32)] = &[(SYS_openat, 2)];

/// They would change the view that paths are judged in, or reach more of the kernel than work needs.
const FORBIDDEN: &[c_long] = &[
    SYS_mount,
    SYS_umount2,
    SYS_pivot_root,
    SYS_chroot,
    SYS_setns,
    SYS_open_tree,
    SYS_move_mount,
    SYS_fsopen,
    SYS_fsconfig,
    SYS_fsmount,
    SYS_fspick,
    SYS_mount_setattr,
    SYS_open_by_handle_at,
    SYS_fanotify_init,
    SYS_add_key,
    SYS_request_key,
    SYS_keyctl,
    SYS_bpf,
    SYS_perf_event_open,
    SYS_userfaultfd,
    SYS_kexec_load,
    SYS_init_module,
    SYS_finit_module,
    SYS_delete_module,
    SYS_acct,
    SYS_swapon,
    SYS_swapoff,
    SYS_quotactl,
    SYS_syslog,
    #[cfg(target_arch = "x86_64")]
    SYS_uselib,
];

/// Their arguments are out of the filter's sight. Programs fall back when a call does not exist.
const ABSENT: &[c_long] = &[SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register, SYS_clone3];

const NAMESPACES: c_int =
    CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP;

/// Requests that change files through a descriptor opened only for reading, by type and number.
const CHANGING_IOCTLS: &[(u8, u8)] = &[
    (b'f', 2),   // FS_IOC_SETFLAGS
    (b'f', 19),  // FS_IOC_SET_ENCRYPTION_POLICY
    (b'f', 133), // FS_IOC_ENABLE_VERITY
    (b'X', 32),  // FS_IOC_FSSETXATTR
    (0x94, 1),   // BTRFS_IOC_SNAP_CREATE
    (0x94, 14),  // BTRFS_IOC_SUBVOL_CREATE
    (0x94, 15),  // BTRFS_IOC_SNAP_DESTROY
    (0x94, 23),  // BTRFS_IOC_SNAP_CREATE_V2
    (0x94, 24),  // BTRFS_IOC_SUBVOL_CREATE_V2
    (0x94, 63),  // BTRFS_IOC_SNAP_DESTROY_V2
];

/// For each call the first rule that matches applies, and with none it is allowed.
fn rules(stops: Stops) -> Vec<Rule> {
    use Verdict::{Allow, Fail, Stop};
    let mut rules = Vec::new();
    let mut add = |call, tests: &[Test], verdict| rules.push(Rule { call, tests: tests.to_vec(), verdict });
    let stop_if = |wanted| if wanted { Stop } else { Allow };

    ALWAYS_STOPPED.iter().chain(OLDER_STOPPED).for_each(|&call| add(call, &[], Stop));
    FORBIDDEN.iter().for_each(|&call| add(call, &[], Fail(EPERM)));
    ABSENT.iter().for_each(|&call| add(call, &[], Fail(ENOSYS)));
    add(SYS_exit_group, &[], stop_if(stops.exits));

    for &(call, flags) in OPENS {
        // Such a handle gives no access, and whatever is then done with it is judged by its object.
        add(call, &[Test::any_bit(flags, O_PATH)], Allow);
        add(call, &[Test::any_bit(flags, O_ACCMODE | O_CREAT | O_TRUNC)], Stop);
        add(call, &[Test::any_bit(flags, O_DIRECTORY)], stop_if(stops.listings));
        add(call, &[], stop_if(stops.reads || stops.listings));
    }

    add(SYS_clone, &[Test::any_bit(0, NAMESPACES)], Fail(EPERM));
    add(SYS_clone, &[Test::masked(0, CLONE_FILES | CLONE_THREAD, CLONE_FILES)], Stop);
    add(SYS_unshare, &[Test::any_bit(0, NAMESPACES)], Fail(EPERM));
    // The answers of a newer listener would take precedence over ours.
    add(SYS_seccomp, &[Test::any_bit(1, SECCOMP_FILTER_FLAG_NEW_LISTENER as c_int)], Fail(EPERM));

    for request in [TIOCSTI, TIOCLINUX] {
        add(SYS_ioctl, &[Test::equals(1, request as c_int)], Fail(EPERM));
    }
    for &(kind, number) in CHANGING_IOCTLS {
        add(SYS_ioctl, &[Test::masked(1, 0xffff, c_int::from(kind) << 8 | c_int::from(number))], Fail(EPERM));
    }

    // Other families, such as vsock, are not confined by a network namespace.
    for call in [SYS_socket, SYS_socketpair].into_iter().filter(|_| !stops.shares_host) {
        for family in [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK] {
            add(call, &[Test::equals(0, family)], Allow);
        }
        add(call, &[], Fail(EAFNOSUPPORT));
    }
    // TCP Fast Open connects without `connect`.
    for (call, flags) in [(SYS_sendto, 3), (SYS_sendmsg, 2), (SYS_sendmmsg, 3)] {
        add(call, &[Test::any_bit(flags, MSG_FASTOPEN)], Fail(EOPNOTSUPP));
    }
    // With no namespaces it has no socket that sends to an address.
    for half in [Test::any_bit(4, -1), Test::any_high_bit(4)] {
        add(SYS_sendto, &[half], stop_if(!stops.shares_host));
    }
    add(SYS_sendmsg, &[], stop_if(!stops.shares_host));
    add(SYS_sendmmsg, &[], stop_if(!stops.shares_host));
    // A send that the supervisor makes is a copy, so its sender would wait in vain for a completion.
    add(SYS_setsockopt, &[Test::equals(1, SOL_SOCKET), Test::equals(2, SO_ZEROCOPY)], Fail(ENOPROTOOPT));

    // The kernel no longer uses this limit, so it carries a launch's permit to its descendants.
    let lineage = RLIMIT_LOCKS as c_int;
    add(SYS_setrlimit, &[Test::equals(0, lineage)], Fail(EPERM));
    for half in [Test::any_bit(2, -1), Test::any_high_bit(2)] {
        add(SYS_prlimit64, &[Test::equals(1, lineage), half], Fail(EPERM));
    }
    rules
}

pub(crate) fn program(stops: Stops, init: nix::unistd::Pid) -> Vec<sock_filter> {
    let mut rules = rules(stops);
    if stops.shares_host {
        rules.extend(shared::rules(stops, init));
    }
    compile::compile(rules, HIGHEST_KNOWN)
}
