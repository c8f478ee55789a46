"""Real clients, with no setting of their own."""

import hashlib
import io
import json
import os
import queue
import re
import sys


def authorization():
    return "Bearer " + os.environ["API_TOKEN"]


def grpc(target):
    import grpc

    channel = grpc.secure_channel(target, grpc.ssl_channel_credentials())
    metadata = [("authorization", authorization())]
    reply, call = channel.unary_unary("/test/Who").with_call(b"", metadata=metadata)
    print(reply.decode(), dict(call.trailing_metadata())["x-token"])

    # Each message waits for the reply to the last, and ends as the secret starts.
    outgoing = queue.Queue()
    replies, heard = channel.stream_stream("/test/Chat")(iter(outgoing.get, None), metadata=metadata), []
    for message in [b"s", b"sk", b"sk-"]:
        outgoing.put(message)
        heard.append(next(replies).decode())
    outgoing.put(None)
    print(*heard, *replies)

    for method in ["Fail", "Drop"]:
        try:
            channel.unary_unary("/test/" + method)(b"", metadata=metadata)
        except grpc.RpcError as error:
            print(error.code().name, error.details())


def websocket(url):
    from websockets.exceptions import ConnectionClosed
    from websockets.sync.client import connect

    with connect(url, additional_headers={"Authorization": authorization()}, max_size=None) as socket:

        def echo(message):
            socket.send(message)
            return socket.recv()

        print(socket.recv(), socket.recv(), echo("ends in sk"), sep="\n")
        print(all(echo(large) == large for large in [os.urandom(3_000_000), "é" * 30_000]))
        try:
            for file in ["public.txt", "customer-data/list.csv"]:
                print(echo(open(file).read()), end="")
        except ConnectionClosed:
            print("closed")


def handshake(url):
    from websockets.exceptions import InvalidStatus
    from websockets.sync.client import connect

    try:
        with connect(url) as socket:
            socket.send("open")
            print(socket.recv())
    except InvalidStatus as error:
        print(error.response.status_code, error.response.headers["x-box-rule"])


def boto3(endpoint):
    import boto3
    import botocore.config
    import requests

    session = boto3.Session()
    print(session.region_name, session.get_credentials().access_key)
    s3 = session.client("s3", endpoint_url=endpoint, config=botocore.config.Config(signature_version="s3v4"))
    s3.put_object(Bucket="bucket", Key="a b/é+=~//c", Body=b"small", Metadata={"Note": "two  spaces"})
    s3.upload_fileobj(io.BytesIO(os.urandom(3_000_000)), "bucket", "large")
    print(s3.get_object(Bucket="bucket", Key="k", VersionId="x y+z")["Body"].read().decode())
    session.client("dynamodb", endpoint_url=endpoint).put_item(TableName="table", Item={"a": {"S": "x" * 2_000_000}})
    print(requests.get(s3.generate_presigned_url("get_object", {"Bucket": "bucket", "Key": "k"})).status_code)


def verify():
    from botocore.auth import S3SigV4Auth, SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    for index, seen in enumerate(json.load(open("seen.json"))):
        headers, body = seen["headers"], open(f"body-{index}", "rb").read()
        pattern = r"AWS4-HMAC-SHA256 Credential=AKIDREAL/\d+/eu-west-1/(\w+)/aws4_request, SignedHeaders=(.*), Signature=(.*)"
        service, names, signature = re.fullmatch(pattern, headers["authorization"]).groups()
        signed = {name: headers[name] for name in names.split(";")}
        request = AWSRequest(seen["method"], f"https://{headers['host']}{seen['target']}", signed, body)
        request.context["timestamp"] = headers["x-amz-date"]
        signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(Credentials("", "real/signing+key"), service, "eu-west-1")
        expected = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        payload = signed.get("x-amz-content-sha256", "UNSIGNED")
        covered = "UNSIGNED" in payload or payload == hashlib.sha256(body).hexdigest()
        whole = all(name in signed for name in headers if name.startswith("x-amz-")) and "X-Amz-" not in seen["target"]
        print(service, signature == expected and covered and whole and signed["x-amz-security-token"] == "real/session+token")


globals()[sys.argv[1]](*sys.argv[2:])
