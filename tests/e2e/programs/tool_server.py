"""An MCP server with the tools in tools.json, two to a page. It notes each line that it gets in `heard`."""

import json
import sys
import time


def say(message):
    print(message if isinstance(message, str) else json.dumps(message), flush=True)


def answer(message):
    params, method = message.get("params", {}), message.get("method")
    arguments = params.get("arguments", {})
    if method == "tools/list":
        tools, start = json.load(open("tools.json")), int(params.get("cursor", 0))
        more = {"nextCursor": str(start + 2)} if start + 2 < len(tools) else {}
        result = {"extra": 1.50, "tools": tools[start : start + 2], **more}
    elif "say" in arguments:
        for line in arguments["say"]:
            say(line)
        return None
    elif "sleep" in arguments:
        for _ in range(arguments["sleep"]):
            time.sleep(0.1)
            if arguments.get("progress"):
                say({"method": "notifications/progress"})
        result = "slept"
    elif "size" in arguments:
        result = "x" * arguments["size"]
    else:
        result = arguments.get("result", "done")
    return {"jsonrpc": "2.0", "id": message["id"], "result": result} if method and "id" in message else None


for line in sys.stdin:
    with open("heard", "a") as heard:
        heard.write(line)
    frame = json.loads(line)
    replies = [reply for reply in map(answer, frame if isinstance(frame, list) else [frame]) if reply]
    if replies:
        say(replies if isinstance(frame, list) else replies[0])
