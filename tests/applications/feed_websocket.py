"""A WebSocket server that answers each message with its own name, and clients that send each line of input.

feed_websocket.py serve PORT NAME | call ADDRESS | stream ADDRESS
"""

import sys

from websockets.exceptions import WebSocketException
from websockets.sync import client, server


def serve(port: int, name: str) -> None:
    def answer(connection: server.ServerConnection) -> None:
        for _ in connection:
            connection.send(name)

    server.serve(answer, "0.0.0.0", port).serve_forever()


def exchange(connection: client.ClientConnection, line: str) -> None:
    connection.send(line)
    print(connection.recv(), flush=True)


def call(url: str) -> None:
    for line in sys.stdin:
        with client.connect(url, proxy=None, open_timeout=None) as connection:
            exchange(connection, line)


def stream(url: str) -> None:
    with client.connect(url, proxy=None, open_timeout=None) as connection:
        for line in sys.stdin:
            exchange(connection, line)


def main() -> None:
    if sys.argv[1] == "serve":
        serve(int(sys.argv[2]), sys.argv[3])
        return
    try:
        {"call": call, "stream": stream}[sys.argv[1]](f"ws://{sys.argv[2]}/feed")
    except (OSError, WebSocketException) as error:
        print(repr(error), flush=True)


if __name__ == "__main__":
    main()
