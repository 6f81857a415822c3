"""A gRPC service whose every message is its own name, and clients that print what they get for each line of input.

stock_grpc.py serve PORT NAME | call ADDRESS | stream ADDRESS
"""

import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

SERVICE = "shop.Stock"
MESSAGES = 3
# A retry could hide a failure.
CHANNEL_OPTIONS = [("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)]


def serve(port: str, name: bytes) -> None:
    def get(_request: bytes, _context: grpc.ServicerContext) -> bytes:
        return name

    def watch(_request: bytes, _context: grpc.ServicerContext) -> Iterator[bytes]:
        for _ in range(MESSAGES):
            time.sleep(0.02)
            yield name

    def answer_each(requests: Iterator[bytes], _context: grpc.ServicerContext) -> Iterator[bytes]:
        for _ in requests:
            yield name

    methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Get": grpc.unary_unary_rpc_method_handler(get),
        "Watch": grpc.unary_stream_rpc_method_handler(watch),
        "Chat": grpc.stream_stream_rpc_method_handler(answer_each),
    }
    server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler(SERVICE, methods)])
    server.add_insecure_port(f"[::]:{port}")
    signal.signal(signal.SIGTERM, lambda *_: server.stop(grace=20))
    server.start()
    server.wait_for_termination()


def call(channel: grpc.Channel) -> Iterator[bytes]:
    """A call of each kind for each line, all on one channel."""
    get: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/{SERVICE}/Get")
    watch: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(f"/{SERVICE}/Watch")
    for _ in sys.stdin:
        answers = [get(b""), *watch(b""), *chat(channel, iter([b""] * MESSAGES))]
        yield answers[-1] if len(answers) == 1 + 2 * MESSAGES else b"a stream was cut short"


def stream(channel: grpc.Channel) -> Iterator[bytes]:
    """One call, with a message for each line."""
    return chat(channel, (line.encode() for line in sys.stdin))


def chat(channel: grpc.Channel, messages: Iterator[bytes]) -> Iterator[bytes]:
    method: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(f"/{SERVICE}/Chat")
    return method(messages)


def main() -> None:
    if sys.argv[1] == "serve":
        serve(sys.argv[2], sys.argv[3].encode())
        return
    client = {"call": call, "stream": stream}[sys.argv[1]]
    try:
        for answer in client(grpc.insecure_channel(sys.argv[2], CHANNEL_OPTIONS)):
            print(answer.decode(), flush=True)
    except grpc.RpcError as error:
        print(error.code(), error.details(), flush=True)


if __name__ == "__main__":
    main()
