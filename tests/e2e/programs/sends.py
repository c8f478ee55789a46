"""Sends that can carry an address. See sockets.rs."""

import array
import ctypes
import errno
import os
import signal
import socket
import struct
import sys
import tempfile
import threading
import time

libc = ctypes.CDLL(None, use_errno=True)


def attempt(action):
    try:
        return action()
    except OSError as error:
        return errno.errorcode.get(error.errno or 0)


def datagrams():
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


def second_thread():
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()


def sendmmsg(sender, path, texts):
    name = ctypes.create_string_buffer(struct.pack("H", socket.AF_UNIX) + path.encode())
    buffers = [ctypes.create_string_buffer(text, len(text)) for text in texts]
    parts = [ctypes.create_string_buffer(struct.pack("PN", ctypes.addressof(b), len(b))) for b in buffers]
    layout = "PIPNPNi4xI4x"
    headers = ctypes.create_string_buffer(
        b"".join(struct.pack(layout, ctypes.addressof(name), len(name), ctypes.addressof(p), 1, 0, 0, 0, 0) for p in parts)
    )
    count = libc.sendmmsg(sender.fileno(), headers, len(texts), 0)
    if count < 0:
        raise OSError(ctypes.get_errno(), "sendmmsg")
    return count, [fields[-1] for fields in struct.iter_unpack(layout, headers.raw[:-1])]


def faithful(threads):
    if threads == "2":
        second_thread()
    os.chdir(tempfile.mkdtemp(dir="."))
    server, client = datagrams(), datagrams()
    server.bind("server")
    client.bind("client")
    print(client.sendto(b"one", "server"), server.recvfrom(9), server.sendto(b"", "client"), client.recvfrom(9))
    print(client.sendmsg([b"t", b"", b"wo"], [], 0, "./server"), server.recvfrom(9))
    print(sendmmsg(client, "server", [b"a", b"bcd"]), server.recv(9), server.recv(9))
    for path in ["missing", ".", "server/x"]:
        print(attempt(lambda: client.sendto(b"x", path)))
    print(attempt(lambda: client.sendmsg([b"x"])), attempt(lambda: client.sendto(bytes(1 << 24), "server")))
    client.connect("server")
    print(os.write(client.fileno(), b"three"), server.recv(9), client.getpeername())

    # A full queue: an error, a time limit, and a wait.
    while (result := attempt(lambda: client.sendmsg([b"x"], [], socket.MSG_DONTWAIT))) == 1:
        pass
    client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 100_000))
    print(result, attempt(lambda: client.sendmsg([b"x"])))
    client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 0))
    if os.fork() == 0:
        time.sleep(0.1)
        while attempt(lambda: server.recv(9, socket.MSG_DONTWAIT)) == b"x":
            pass
        os._exit(0)
    print(client.sendmsg([b"last"]), os.wait()[1])

    for kind in [socket.SOCK_DGRAM, socket.SOCK_SEQPACKET, socket.SOCK_STREAM]:
        left, right = socket.socketpair(socket.AF_UNIX, kind)
        reading, writing = os.pipe()
        socket.send_fds(left, [b"fd"], [writing, writing])
        text, passed, _, _ = socket.recv_fds(right, 9, 4)
        print(left.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE), text, len(passed), os.write(passed[1], b"p"), os.read(reading, 9))
        print(attempt(lambda: left.sendmsg([b"x"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [999]))])))

    large = os.urandom(3_000_000)
    if os.fork() == 0:
        time.sleep(0.1)
        os._exit(right.recv(2 * len(large), socket.MSG_WAITALL) != large + large)
    print(left.sendmsg([large, large]), os.wait()[1])
    right.close()
    signal.signal(signal.SIGPIPE, lambda *_: print("SIGPIPE"))
    print(attempt(lambda: left.sendmsg([b"x"], [], socket.MSG_NOSIGNAL)), attempt(lambda: left.sendmsg([b"x"])))

    udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    udp.bind(("127.0.0.1", 0))
    print(udp.sendto(b"udp", udp.getsockname()), udp.recv(9))
    print(udp.sendmsg([b"tos"], [(socket.IPPROTO_IP, socket.IP_TOS, struct.pack("i", 4))], 0, udp.getsockname()), udp.recv(9))


def routes():
    def connected():
        sender = datagrams()
        sender.connect("host.sock")
        sender.send(b"x")

    pair = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    for route in [
        lambda: datagrams().sendto(b"x", "host.sock"),
        lambda: datagrams().sendmsg([b"x"], [], 0, "host.sock"),
        lambda: sendmmsg(datagrams(), "host.sock", [b"x"]),
        lambda: pair[0].sendto(b"x", f"/proc/self/fd/{os.open('host.sock', os.O_PATH)}"),
        connected,
    ]:
        print(attempt(lambda: (route(), "sent")[1]))


def race(tries):
    """Another thread keeps swapping a stream socket for a datagram socket."""
    stream, other, slot = socket.socket(socket.AF_UNIX), datagrams(), socket.socket(socket.AF_UNIX)
    sys.setswitchinterval(1e-6)

    def swap():
        while True:
            for source in (stream, other):
                libc.dup2(source.fileno(), slot.fileno())

    threading.Thread(target=swap, daemon=True).start()
    for _ in range(int(tries)):
        attempt(lambda: slot.sendmsg([b"x"], [], socket.MSG_DONTWAIT, "host.sock"))
    os._exit(0)


def netlink():
    """Reads the loopback interface, and sets its MTU."""
    second_thread()
    route = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    for name, kind, attribute in [("query", 18, b""), ("change", 16, struct.pack("HHI", 8, 4, 9000))]:
        body = struct.pack("BxHiII", 0, 0, 1, 0, 0) + attribute
        route.sendto(struct.pack("IHHII", 16 + len(body), kind, 5, 1, 0) + body, (0, 0))
        while struct.unpack_from("IH", reply := route.recv(65536))[1] != 2:
            pass
        code = -struct.unpack_from("i", reply, 16)[0]
        print(name, errno.errorcode.get(code, code))


globals()[sys.argv[1]](*sys.argv[2:])
