"""Makes the requests in steps.json, of a command or a URL, and prints all that the server says."""

import json
import re
import subprocess
import sys
import urllib.error
import urllib.request
from typing import Any

ANSWERS = {
    "roots/list": {"roots": []},
    "sampling/createMessage": {"role": "assistant", "model": "mock", "content": {"type": "text", "text": "sampled"}},
    "elicitation/create": {"action": "decline"},
}


def over_stdio():
    server = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)

    def send(message):
        print(json.dumps(message), file=server.stdin)
        return server.stdout

    return send


def over_http():
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}

    def send(message):
        try:
            reply = urllib.request.urlopen(urllib.request.Request(sys.argv[1], json.dumps(message).encode(), headers))
        except urllib.error.HTTPError as error:
            reply = error
        headers.update({name: value for name, value in reply.headers.items() if name.lower() == "mcp-session-id"})
        return (text for line in reply if (text := re.sub("^data: ", "", line.decode())).startswith("{"))

    return send


send = over_http() if sys.argv[1].startswith("http") else over_stdio()
client: dict[str, Any] = {"protocolVersion": "2025-11-25", "clientInfo": {"name": "test", "version": "1"}}
steps = [["initialize", {**client, "capabilities": {"sampling": {}, "elicitation": {}}}], *json.load(open("steps.json"))]
for number, (method, params) in enumerate(steps):
    for line in send({"jsonrpc": "2.0", "id": f"step-{number}", "method": method, "params": params}):
        message = json.loads(line)
        if "list_changed" not in message.get("method", ""):
            print(line.strip())
        if "method" in message and "id" in message:
            send({"jsonrpc": "2.0", "id": message["id"], "result": ANSWERS[message["method"]]})
        elif message.get("id") == f"step-{number}":
            break
    if method == "initialize":
        send({"jsonrpc": "2.0", "method": "notifications/initialized"})
