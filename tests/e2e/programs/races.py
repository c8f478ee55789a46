"""Opens `public` while another thread tries to make that mean `hidden`, and counts what was read.

Usage: races.py path|link TRIES
"""

import collections
import ctypes
import os
import sys
import threading

libc = ctypes.CDLL(None)
race, tries = sys.argv[1], int(sys.argv[2])
path = ctypes.create_string_buffer(b"public" if race == "path" else b"link", 16)
done = False


def rewrite_path():
    while not done:
        libc.memcpy(path, b"hidden", 6)
        libc.memcpy(path, b"public", 6)


def swap_link():
    os.symlink("hidden", "other")
    while not done:
        libc.renameat2(-100, b"link", -100, b"other", 2)


if race == "link":
    os.symlink("public", "link")
threading.Thread(target=rewrite_path if race == "path" else swap_link).start()
seen: collections.Counter[bytes] = collections.Counter()
for _ in range(tries):
    fd = libc.open(path, os.O_RDONLY)
    seen[os.read(fd, 6) if fd >= 0 else b"failed"] += 1
    libc.close(fd)
done = True
print(seen[b"PUBLIC"], seen[b"HIDDEN"], seen[b"failed"])
