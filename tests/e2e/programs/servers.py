"""Real servers on loopback, with the mocks' certificate. Each prints its port and runs until its input ends."""

import asyncio
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor


def grpc():
    import grpc

    def who(_, context):
        token = dict(context.invocation_metadata())["authorization"]
        print(token)
        context.set_trailing_metadata([("x-token", token)])
        return token.encode()

    methods = {
        "Who": grpc.unary_unary_rpc_method_handler(who),
        "Chat": grpc.stream_stream_rpc_method_handler(lambda messages, _: messages),
        "Fail": grpc.unary_unary_rpc_method_handler(lambda _, c: c.abort(grpc.StatusCode.NOT_FOUND, "no such thing")),
    }
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("test", methods)])
    identity = open("mock.pem", "rb").read()
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(identity, identity)]))
    server.start()
    print(port)
    sys.stdin.read()


def websocket():
    from websockets.exceptions import ConnectionClosed
    from websockets.sync.server import serve

    def talk(socket):
        token, count = socket.request.headers.get("authorization"), 0
        if token:
            print(token)
            socket.send(token)
            socket.send([token[7:15], token[15:]])
        try:
            for count, message in enumerate(socket, 1):
                socket.send(message)
        except ConnectionClosed:
            print(count, "messages")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("mock.pem")
    server = serve(talk, "127.0.0.1", 0, ssl=context, max_size=None)
    print(server.socket.getsockname()[1])
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()


def ssh():
    import asyncssh

    class Anyone(asyncssh.SSHServer):
        def begin_auth(self, _):
            return False

    async def run(process):
        pipe = asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_shell(process.command, stdin=pipe, stdout=pipe)
        await process.redirect(stdin=child.stdin)
        while data := await child.stdout.read(65536):
            process.stdout.write(data)
        process.exit(await child.wait())

    async def main():
        key = asyncssh.generate_private_key("ssh-ed25519")
        options = dict(server_factory=Anyone, server_host_keys=[key], process_factory=run, encoding=None)
        server = await asyncssh.listen("127.0.0.1", 0, **options)
        print(server.get_port())
        await asyncio.to_thread(sys.stdin.read)

    asyncio.run(main())


globals()[sys.argv[1]]()
