#!/usr/bin/python3
"""Stands in for Kiro CLI, with the login exchange and the database that its maker's published source describes."""

import json
import os
import sqlite3
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

KEY = "kirocli:social:token"


def post(url: str, body: dict[str, str], token: str = "") -> str:
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
    with urlopen(Request(url, json.dumps(body).encode(), headers)) as reply:
        return str(reply.read().decode())


place = Path.home() / ".local/share/kiro-cli"
place.mkdir(parents=True, exist_ok=True)
database = sqlite3.connect(place / "data.sqlite3", isolation_level=None)
database.execute("PRAGMA journal_mode = WAL")
for table in ("auth_kv", "conversations_v2"):
    database.execute(f"CREATE TABLE IF NOT EXISTS {table} (key TEXT PRIMARY KEY, value TEXT)")
if sys.argv[1] == "login":
    subprocess.run([os.environ["BROWSER"], "https://app.kiro.dev/signin?state=1"], check=True)
    tokens = post("https://prod.us-east-1.auth.desktop.kiro.dev/oauth/token", {"code": "granted"})
    database.execute("INSERT INTO auth_kv VALUES (?, ?)", (KEY, tokens))
    database.execute("INSERT INTO conversations_v2 VALUES ('first', 'Said while logging in')")
else:
    [(tokens,)] = database.execute("SELECT value FROM auth_kv WHERE key = ?", (KEY,))
    print(post("https://runtime.us-east-1.kiro.dev/chat", {}, json.loads(tokens)["accessToken"]))
database.close()
