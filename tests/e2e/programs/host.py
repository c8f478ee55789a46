"""Runs a command as a host with less to offer would: `host.py TRAIT,... COMMAND...`. See support/host.rs."""

import ctypes
import errno
import os
import signal
import struct
import sys

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long
IS_X86 = os.uname().machine == "x86_64"
CLONE_NEWUSER, ANY_NAMESPACE = 0x10000000, 0x7E020000
LOAD, EQUALS, AT_LEAST, ANY_BIT, RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x50000
# x86-64's and AArch64's numbers of what Docker's default profile refuses a process without capabilities.
REFUSED = {
    "acct": (163, 89), "add_key": (248, 217), "bpf": (321, 280), "fanotify_init": (300, 262), "kcmp": (312, 272),
    "keyctl": (250, 219), "mbind": (237, 235), "mount": (165, 40), "move_pages": (279, 239),
    "open_by_handle_at": (304, 265), "perf_event_open": (298, 241), "pivot_root": (155, 41), "quotactl": (179, 60),
    "request_key": (249, 218), "set_mempolicy": (238, 237), "setdomainname": (171, 162), "sethostname": (170, 161),
    "setns": (308, 268), "syslog": (103, 116), "umount2": (166, 39), "unshare": (272, 97), "userfaultfd": (323, 282),
}  # fmt: skip
# io_uring, the new mount calls, pidfd_getfd, process_madvise and mount_setattr.
REFUSED_ON_BOTH = [*range(425, 434), 438, 440, 442]
CLONE, SECCOMP = (56, 317) if IS_X86 else (220, 277)
CLONE3, LANDLOCK_CREATE_RULESET, FIRST_UNKNOWN = 435, 444, 457


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def write(path, text):
    with open(path, "w") as file:
        file.write(text)


def install(body, flags=0):
    steps = [(LOAD, 0, 0, 0), *body, (RETURN, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    checked(libc.prctl(38, 1, 0, 0, 0))  # PR_SET_NO_NEW_PRIVS
    return checked(libc.syscall(SECCOMP, 1, flags, struct.pack("HP", len(steps), ctypes.addressof(code))))


def refuse(number, error, test=EQUALS):
    return [(test, 0, 1, number), (RETURN, 0, 0, FAIL | error)]


def no_namespaces():
    uid, gid = os.getuid(), os.getgid()
    checked(libc.unshare(CLONE_NEWUSER))
    for name, text in [("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")]:
        write(f"/proc/self/{name}", text)
    write("/proc/sys/user/max_user_namespaces", "0")


def container():
    numbers = [both[not IS_X86] for both in REFUSED.values()] + REFUSED_ON_BOTH
    body = [step for number in numbers for step in refuse(number, errno.EPERM)]
    body += refuse(CLONE3, errno.ENOSYS) + refuse(FIRST_UNKNOWN, errno.ENOSYS, AT_LEAST)
    install(body + [(EQUALS, 0, 3, CLONE), (LOAD, 0, 0, 16), *refuse(ANY_NAMESPACE, errno.EPERM, ANY_BIT)])


def no_landlock():
    install(refuse(LANDLOCK_CREATE_RULESET, errno.ENOSYS))


def listener_taken():
    listener = install([], flags=8)  # SECCOMP_FILTER_FLAG_NEW_LISTENER
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.close(listener)


for trait in sys.argv[1].split(","):
    globals()[trait]()
for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(ignored, signal.SIG_DFL)
os.execvp(sys.argv[2], sys.argv[2:])
