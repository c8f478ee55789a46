//! The rules that take the place of network, PID and IPC namespaces in Landlock mode.

use libc::*;
use nix::unistd::Pid;

use super::Stops;
use super::compile::{Rule, Test, Verdict};

// From linux/net.h, asm-generic/fcntl.h, asm-generic/sockios.h and linux/ioprio.h.
const TYPE_BITS: c_int = 0xf;
const F_SETSIG: c_int = 10;
const F_SETOWN_EX: c_int = 15;
const SET_OWNER: [c_int; 2] = [0x8901, 0x8902];
const IOPRIO_WHO_PROCESS: c_int = 1;

/// They name the host's segments, queues and semaphores by number or by a name with no path.
const HOST_IPC: &[c_long] = &[
    SYS_shmget,
    SYS_shmat,
    SYS_shmctl,
    SYS_msgget,
    SYS_msgsnd,
    SYS_msgrcv,
    SYS_msgctl,
    SYS_semget,
    SYS_semop,
    SYS_semtimedop,
    SYS_semctl,
    SYS_mq_open,
    SYS_mq_unlink,
];
/// They act on any process of the user's, whose id is their first argument. Landlock stops none of them.
const ON_A_PROCESS: &[c_long] =
    &[SYS_prlimit64, SYS_sched_setaffinity, SYS_sched_setattr, SYS_sched_setparam, SYS_sched_setscheduler];
/// Git, for one, gives up if it has been told that it may read a file and then finds none.
const ACCESS: &[c_long] = &[
    SYS_faccessat,
    SYS_faccessat2,
    #[cfg(target_arch = "x86_64")]
    SYS_access,
];
const SIGNALLING: &[c_long] = &[SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo];

pub(super) fn rules(stops: Stops, init: Pid) -> Vec<Rule> {
    use Verdict::{Allow, Fail, Stop};
    let mut rules = Vec::new();
    let mut add = |call, tests: &[Test], verdict| rules.push(Rule { call, tests: tests.to_vec(), verdict });
    let (family, kind) = (|family| Test::equals(0, family), |kind| Test::masked(1, TYPE_BITS, kind));

    // The supervisor makes each socket that could connect. A datagram's could send anywhere without that.
    for (call, verdict) in [(SYS_socket, Stop), (SYS_socketpair, Allow)] {
        add(call, &[family(AF_UNIX), kind(SOCK_STREAM)], verdict);
        add(call, &[family(AF_UNIX), kind(SOCK_SEQPACKET)], verdict);
        add(call, &[family(AF_UNIX)], Fail(EACCES));
    }
    for own in [AF_INET, AF_INET6] {
        for protocol in [0, IPPROTO_TCP] {
            add(SYS_socket, &[family(own), kind(SOCK_STREAM), Test::equals(2, protocol)], Stop);
        }
        add(SYS_socket, &[family(own)], Fail(EACCES));
    }
    // Runtimes list the interfaces with it. Without a privilege it can only ask.
    add(SYS_socket, &[family(AF_NETLINK), Test::equals(2, NETLINK_ROUTE)], Stop);
    add(SYS_socket, &[], Fail(EAFNOSUPPORT));
    add(SYS_socketpair, &[], Fail(EAFNOSUPPORT));
    add(SYS_listen, &[], Stop);
    ACCESS.iter().for_each(|&call| add(call, &[], Stop));

    // Landlock would refuse it with an error after which some libraries do not try the terminal's name.
    add(SYS_ioctl, &[Test::equals(1, TIOCGPTPEER as c_int)], Fail(ENOSYS));
    HOST_IPC.iter().for_each(|&call| add(call, &[], Fail(ENOSYS)));
    // The supervisor could not read its calls any more, so it only seems to work.
    add(SYS_prctl, &[Test::equals(0, PR_SET_DUMPABLE), Test::equals(1, 0)], Fail(0));

    ON_A_PROCESS.iter().for_each(|&call| add(call, &[Test::any_bit(0, -1)], Stop));
    for (call, process) in [(SYS_setpriority, PRIO_PROCESS as c_int), (SYS_ioprio_set, IOPRIO_WHO_PROCESS)] {
        add(call, &[Test::equals(0, process), Test::equals(1, 0)], Allow);
        add(call, &[Test::equals(0, process)], Stop);
        add(call, &[], Fail(EPERM));
    }
    // Init ends the sandbox by its groups, so none may be init's, and no new one may come meanwhile.
    add(SYS_setpgid, &[Test::equals(1, init.as_raw())], Fail(EPERM));
    add(SYS_setpgid, &[], Stop);
    add(SYS_setsid, &[], Stop);

    if stops.signals {
        SIGNALLING.iter().for_each(|&call| add(call, &[], Stop));
        add(SYS_fcntl, &[Test::equals(1, F_SETOWN)], Stop);
        // Whom these would signal can change after it has been looked at.
        add(SYS_pidfd_send_signal, &[], Fail(ENOSYS));
        add(SYS_fcntl, &[Test::equals(1, F_SETOWN_EX)], Fail(EPERM));
        // A terminal picks an owner by itself, which can be init. That blocks every other signal.
        for signal in [SIGKILL, SIGSTOP] {
            add(SYS_fcntl, &[Test::equals(1, F_SETSIG), Test::equals(2, signal)], Fail(EPERM));
        }
        SET_OWNER.iter().for_each(|&request| add(SYS_ioctl, &[Test::equals(1, request)], Fail(EPERM)));
    }
    rules
}
