"""The load of the soak, until a file named `stop` appears. See tests/bench/soak.rs."""

import http.client
import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor


def turns():
    return itertools.takewhile(lambda _: not os.path.exists("stop"), itertools.count(1))


def build():
    os.makedirs("c", exist_ok=True)
    for turn in turns():
        for n in range(12):
            with open(f"c/f{n}.c", "w") as file:
                file.write(f"#include <stdio.h>\nint f{n}(void) {{ return puts(\"{turn}\"); }}\n")
        subprocess.run(["make", "-sBj4", "-C", "c", "CC=gcc", *(f"f{n}.o" for n in range(12))], check=True)
    return turn


def post(port, path):
    for turn in turns():
        if turn % 50 == 1:
            connection = http.client.HTTPSConnection("api.test", port)
        connection.request("POST", f"{path}/{turn % 1000}", b"x" * 2000, {"Authorization": "Bearer " + os.environ["API_TOKEN"]})
        reply = connection.getresponse()
        assert (reply.read(), reply.status) == (b"ok", 200)
    return turn


def call():
    """Each session has a server of its own, which says how many calls it has had."""
    total = 0
    for _ in turns():
        with subprocess.Popen(["box", "mcp", "wrap", "counter"], stdin=-1, stdout=-1, text=True) as session:
            assert session.stdin and session.stdout
            for number in range(500):
                params = {"name": "count", "arguments": {}}
                message = {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}
                print(json.dumps(message), file=session.stdin, flush=True)
                reply = json.loads(session.stdout.readline())
                assert "result" in reply, reply
                heard = reply["result"]["calls"]
        total += heard
    return total


def serve():
    calls = 0
    for message in map(json.loads, sys.stdin):
        calls += message["method"] == "tools/call"
        if "id" in message:
            result = {"calls": calls, "tools": [{"name": "count"}]}
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)


if sys.argv[1] == "serve":
    serve()
elif sys.argv[1] == "doomed":
    post(int(sys.argv[2]), "/doomed")
else:
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(build), pool.submit(call), *(pool.submit(post, int(sys.argv[2]), "/steady") for _ in "ab")]
        print("up", flush=True)
        builds, calls, *posts = (job.result() for job in jobs)
        print(builds, calls, sum(posts))
