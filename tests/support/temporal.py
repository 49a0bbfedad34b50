"""Temporal's development server on loopback, workers for it, and a TLS gateway in front of it."""

import json
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from tests.support.real_clients import TOOLS


class DevServer:
    """Its state is in a file, so it can be killed and started again."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.address, self._folder = f"127.0.0.1:{self.port}", folder

    def __enter__(self):
        command = [TOOLS / "temporal/bin/temporal", "server", "start-dev", "--headless"]
        command += ["--ip", "127.0.0.1", "--port", str(self.port)]
        command += ["--db-filename", self._folder / "temporal.db"]
        command += ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=OFF"]
        self._process = subprocess.Popen(
            command,
            env={"HOME": str(self._folder)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for _ in range(600):
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return self
            time.sleep(0.05)
        self.__exit__()
        raise AssertionError("Temporal did not start.")

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()


def start_workers(cli, count, *options, env=None, cwd=None):
    """Start them side by side, and return once each has said that it is ready."""
    workers = [cli.start("worker", "--json", *options, env=env, cwd=cwd) for _ in range(count)]
    for worker in workers:
        assert next_event(worker)["event"] == "ready"
    return workers


def next_event(worker):
    line = worker.stdout.readline()
    assert line, worker.stderr.read()
    return json.loads(line)


@contextmanager
def tls_gateway(address, folder, key):
    """Yield the address and certificate of a gRPC proxy that wants TLS and this API key."""
    import grpc

    certificate, secret = folder / "certificate.pem", folder / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=flowtape-test"
    make += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(
        [*make.split(), "-keyout", secret, "-out", certificate], check=True, capture_output=True
    )
    channel = grpc.insecure_channel(address)

    class Forward(grpc.GenericRpcHandler):
        def service(self, details):
            def forward(request, context):
                if dict(details.invocation_metadata).get("authorization") != f"Bearer {key}":
                    context.abort(grpc.StatusCode.UNAUTHENTICATED, "Request unauthorized.")
                left = min(context.time_remaining(), 100)
                reply = channel.unary_unary(details.method).future(request, timeout=left)
                context.add_callback(reply.cancel)
                try:
                    return reply.result()
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())

            return grpc.unary_unary_rpc_method_handler(forward)

    gateway = grpc.server(ThreadPoolExecutor(32), [Forward()])
    credentials = grpc.ssl_server_credentials([(secret.read_bytes(), certificate.read_bytes())])
    port = gateway.add_secure_port("127.0.0.1:0", credentials)
    gateway.start()
    try:
        yield f"127.0.0.1:{port}", certificate
    finally:
        gateway.stop(0).wait()
        channel.close()
