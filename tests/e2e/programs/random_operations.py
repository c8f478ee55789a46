"""Runs seeded random file operations in the working directory, printing each result and then the tree.

Usage: random_operations.py FIRST_SEED SEEDS STEPS. Each seed gets a directory of its own.
With ROUND in the environment the operations are others, for a tree that is there already.
"""

import ctypes
import errno
import fcntl
import os
import random
import socket
import stat
import sys

libc = ctypes.CDLL(None, use_errno=True)
NAMES = [b"a", b"b", b"c", b"d", b"\xff\n"]
OPTIONAL_FLAGS = [
    (os.O_CREAT, 0.5), (os.O_EXCL, 0.15), (os.O_TRUNC, 0.2), (os.O_APPEND, 0.2), (os.O_NOFOLLOW, 0.15),
    (os.O_DIRECTORY, 0.1), (os.O_PATH, 0.07), (os.O_TMPFILE, 0.05), (os.O_CLOEXEC, 0.5),
]
SYS_OPENAT2, AT_FDCWD, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 437, -100, 0x400, 0x1000


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
    return result


class Sequence:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.top = os.getcwdb()
        # Fixed numbers, so that /proc/self/fd/N means the same in every run.
        self.open_fds = {}

    def chance(self, probability):
        return self.random.random() < probability

    def name(self):
        return b"n" * 256 if self.chance(0.01) else self.random.choice(NAMES)

    def relative(self):
        parts = [self.name() for _ in range(self.random.choice([1, 1, 1, 2, 2, 3]))]
        if self.chance(0.1):
            parts.insert(self.random.randint(1, len(parts)), b".")
        return b"/".join(parts) + (b"/" if self.chance(0.07) else b"")

    def path(self, followed=False):
        kind = self.random.random()
        if kind < 0.01:
            return b""
        if kind < 0.1:
            return self.top + b"//" + self.relative()
        if kind < 0.17:
            return self.top + b"/fixed/../" + self.relative()
        if kind < 0.23 and self.open_fds:
            return b"/proc/self/fd/%d" % self.fd() + (b"" if followed and self.chance(0.5) else b"/" + self.relative())
        return self.relative()

    def fd(self):
        return self.random.choice(sorted(self.open_fds)) if self.open_fds and self.chance(0.97) else 99

    def at(self):
        return self.fd() if self.chance(0.15) else AT_FDCWD

    def mode(self):
        return self.random.choice([0o777, 0o755, 0o700, 0o644, 0o666, 0o600, 0o500, 0o2775])

    def flags(self):
        access = self.random.choice([os.O_RDONLY, os.O_WRONLY, os.O_RDWR])
        flags = access | os.O_NONBLOCK
        for flag, probability in OPTIONAL_FLAGS:
            flags |= flag if self.chance(probability) else 0
        return flags

    def keep(self, fd):
        number = self.random.randrange(50, 56)
        description = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_PATH)
        result = (description, os.get_inheritable(fd), os.fstat(fd).st_mode)
        os.dup2(fd, number)
        os.close(fd)
        self.open_fds[number] = True
        return result

    def op_open(self):
        return self.keep(checked(libc.openat(self.at(), self.path(True), self.flags(), self.mode())))

    def op_read(self):
        flags = os.O_NONBLOCK | self.random.choice([0, os.O_NOFOLLOW, os.O_DIRECTORY, os.O_CLOEXEC])
        return self.keep(checked(libc.openat(self.at(), self.path(True), flags)))

    def op_openat2(self):
        flags = self.flags() & ~os.O_PATH
        creates = flags & os.O_CREAT or flags & os.O_TMPFILE == os.O_TMPFILE
        how = (ctypes.c_uint64 * 3)(flags, self.mode() if creates else 0, self.random.choice([0, 2, 4, 8, 16]))
        path = self.random.choice([self.relative(), self.top + b"/fixed/../" + self.relative()])
        return self.keep(checked(libc.syscall(SYS_OPENAT2, self.at(), path, how, ctypes.c_size_t(24))))

    def op_write(self):
        return os.write(self.fd(), b"x" * self.random.randrange(9))

    def op_mkdir(self):
        return checked(libc.mkdirat(self.at(), self.path(), self.mode() | 0o500))

    def op_mkfifo(self):
        return checked(libc.mkfifoat(self.at(), self.path(), self.mode()))

    def op_bind(self):
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(self.relative())

    def op_symlink(self):
        target = self.top + b"/" + self.relative() if self.chance(0.3) else self.relative()
        return checked(libc.symlinkat(target, self.at(), self.path()))

    def op_link(self):
        flags = self.random.choice([0, AT_SYMLINK_FOLLOW])
        return checked(libc.linkat(self.at(), self.path(flags), self.at(), self.path(), flags))

    def op_unlink(self):
        return checked(libc.unlinkat(self.at(), self.path(), self.random.choice([0, 0, 0x200])))

    def op_rename(self):
        flags = self.random.choice([0, 0, 1, 2])
        old_at, old, new_at, new = self.at(), self.path(), self.at(), self.path()
        result = libc.renameat2(old_at, old, new_at, new, flags)
        # Kernels differ in which they report when both apply.
        if result < 0 and ctypes.get_errno() in (errno.EINVAL, errno.ENOTDIR) and b"/" in (old[-1:], new[-1:]):
            return "EINVAL or ENOTDIR"
        return checked(result)

    def op_chmod(self):
        return os.chmod(self.fd() if self.chance(0.3) else self.path(True), self.mode() | 0o500)

    def op_chown(self):
        flags = self.random.choice([0, 0x100, AT_EMPTY_PATH])
        return checked(libc.fchownat(self.at(), self.path(), self.random.choice([-1, os.getuid()]), -1, flags))

    def op_utime(self):
        path, follow = self.path(), self.chance(0.5)
        os.utime(path, ns=(1, 2_000_000_003), follow_symlinks=follow)
        return os.stat(path, follow_symlinks=follow).st_mtime_ns

    def op_truncate(self):
        return os.truncate(self.fd() if self.chance(0.4) else self.path(True), self.random.randrange(-1, 9))

    def op_xattr(self):
        subject, follow = (self.fd(), True) if self.chance(0.3) else (self.path(), self.chance(0.7))
        if self.chance(0.3):
            return os.removexattr(subject, "user.x", follow_symlinks=follow)
        return os.setxattr(subject, "user.x", b"v", self.random.randrange(3), follow_symlinks=follow)

    def op_umask(self):
        return os.umask(self.random.choice([0, 0o022, 0o077]))

    def op_chdir(self):
        return os.chdir(self.top if self.chance(0.6) else self.relative())


def show_tree(path, top):
    for name in sorted(os.listdir(path)):
        child = os.path.join(path, name)
        found = os.lstat(child)
        detail = None
        if stat.S_ISLNK(found.st_mode):
            detail = os.readlink(child).replace(top, b"")
        elif stat.S_ISREG(found.st_mode):
            with open(child, "rb") as file:
                detail = (file.read(), os.listxattr(child), found.st_nlink)
        print(child.replace(top, b""), oct(found.st_mode), detail)
        if stat.S_ISDIR(found.st_mode):
            show_tree(child, top)


def main():
    first, seeds, steps = map(int, sys.argv[1:])
    operations = sorted(name for name in vars(Sequence) if name.startswith("op_"))
    operations += ["op_open", "op_open", "op_mkdir", "op_mkdir", "op_rename", "op_unlink", "op_unlink"]
    start = os.getcwdb()
    for seed in range(first, first + seeds):
        top = start + b"/%d" % seed
        os.umask(0o022)
        os.makedirs(top + b"/fixed", exist_ok=True)
        os.chdir(top)
        sequence = Sequence(seed + 1_000_000 * int(os.environ.get("ROUND", 0)))
        for step in range(steps):
            name = sequence.random.choice(operations)
            try:
                result = getattr(sequence, name)()
            except OSError as error:
                result = errno.errorcode.get(error.errno or 0)
            print(seed, step, name, result)
        show_tree(top, top)
        os.closerange(50, 56)


main()
