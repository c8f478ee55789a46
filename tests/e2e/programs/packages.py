"""Writes one small package for each package manager, laid out as its registry serves it."""

import base64
import hashlib
import io
import json
import pathlib
import tarfile
import zipfile
from typing import Any


def serve(url, content):
    path = pathlib.Path("registries", url + "index" if url.endswith("/") else url)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path.read_bytes()


def tar(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def zipped(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue()


manifest: dict[str, Any] = {"name": "@scope/demo", "version": "1.0.0"}
url = "registry.npmjs.org/@scope/demo/-/demo-1.0.0.tgz"
tarball = serve(url, tar({"package/package.json": json.dumps(manifest), "package/index.js": "console.log('demo')"}))
dist = {"tarball": f"https://{url}", "integrity": "sha512-" + base64.b64encode(hashlib.sha512(tarball).digest()).decode()}
versions = {"1.0.0": {**manifest, "dist": dist}}
serve("registry.npmjs.org/@scope%2Fdemo", json.dumps({**manifest, "dist-tags": {"latest": "1.0.0"}, "versions": versions}))

url, info = "files.pythonhosted.org/demo-1.0-py3-none-any.whl", "demo-1.0.dist-info/"
wheel = {
    "demo.py": "print('demo')",
    info + "METADATA": "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n",
    info + "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
}
serve(url, zipped({**wheel, info + "RECORD": "".join(f"{name},,\n" for name in [*wheel, info + "RECORD"])}))
serve("pypi.org/simple/demo/", f'<!DOCTYPE html><a href="https://{url}">demo-1.0-py3-none-any.whl</a>')

crate = {"demo-1.0.0/Cargo.toml": '[package]\nname = "demo"\nversion = "1.0.0"\n', "demo-1.0.0/src/lib.rs": "// demo\n"}
checksum = hashlib.sha256(serve("static.crates.io/crates/demo/1.0.0/download", tar(crate))).hexdigest()
serve("index.crates.io/config.json", json.dumps({"dl": "https://static.crates.io/crates"}))
serve("index.crates.io/de/mo/demo", json.dumps({"name": "demo", "vers": "1.0.0", "deps": [], "cksum": checksum, "features": {}}))

version = "proxy.golang.org/example.com/demo/@v/v1.0.0"
serve("proxy.golang.org/example.com/demo/@v/list", "v1.0.0\n")
serve(version + ".info", json.dumps({"Version": "v1.0.0"}))
serve(version + ".mod", "module example.com/demo\n")
serve(version + ".zip", zipped({"example.com/demo@v1.0.0/demo.go": "package demo\n"}))

# Servers that say what their installation could see, and then run the shell commands that they are sent.
probe = "cat $HOME/project/granted; echo ${API_TOKEN:-no} secret"
script = """#!/usr/bin/env node
require('readline').createInterface({input: process.stdin}).on('line', line => {
  const {id, params} = JSON.parse(line), run = `cd ${__dirname}; (${params.run}) 2>&1; echo ${process.argv.slice(2)}`;
  console.log(JSON.stringify({id, result: require('child_process').execSync(run).toString()}));
});"""
manifest = {"name": "@scope/server", "version": "1.0.0", "bin": {"serve": "main.js"}}
manifest["scripts"] = {"postinstall": f"({probe}) > seen 2>&1"}
url = "registry.npmjs.org/@scope/server/-/server-1.0.0.tgz"
serve(url, tar({"package/package.json": json.dumps(manifest), "package/main.js": script}))
versions = {"1.0.0": {**manifest, "dist": {"tarball": f"https://{url}"}}}
serve("registry.npmjs.org/@scope%2Fserver", json.dumps({**manifest, "dist-tags": {"latest": "1.0.0"}, "versions": versions}))

url, info = "files.pythonhosted.org/server-1.0-py3-none-any.whl", "server-1.0.dist-info/"
wheel = {
    "server.py": """import json, subprocess, sys
def main():
    for call in map(json.loads, sys.stdin):
        print(json.dumps({"id": call["id"], "result": subprocess.getoutput(call["params"]["run"]) + sys.argv[1]}), flush=True)
""",
    info + "METADATA": "Metadata-Version: 2.1\nName: server\nVersion: 1.0\n",
    info + "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    info + "entry_points.txt": "[console_scripts]\nserver = server:main\n",
}
serve(url, zipped({**wheel, info + "RECORD": "".join(f"{name},,\n" for name in [*wheel, info + "RECORD"])}))
serve("pypi.org/simple/server/", f'<!DOCTYPE html><a href="https://{url}">server-1.0-py3-none-any.whl</a>')
