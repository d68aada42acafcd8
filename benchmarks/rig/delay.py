"""A network on loopback: it holds each request back, and counts round trips. Run as a process of its own."""

import asyncio
import mmap
import sys
from collections import deque

HOST = "127.0.0.1"


class Server(asyncio.Protocol):
    def __init__(self, client):
        self.client = client

    def data_received(self, data):
        self.client.waits = False
        self.client.transport.write(data)

    def connection_lost(self, error):
        self.client.transport.close()


class Client(asyncio.Protocol):
    waits, server = False, None

    def connection_made(self, transport):
        self.transport, self.held = transport, deque()
        transport.pause_reading()
        self.connecting = loop.create_task(self.connect())

    async def connect(self):
        self.server, _ = await loop.create_connection(lambda: Server(self), host, int(behind))
        self.transport.resume_reading()

    def data_received(self, data):
        trips[0] += not self.waits
        self.waits = True
        self.held.append(data)
        loop.call_later(delay, lambda: self.server.write(self.held.popleft()))

    def connection_lost(self, error):
        if self.server:
            loop.call_later(2 * delay, self.server.close)


if __name__ == "__main__":
    port, host, behind, milliseconds, counter = sys.argv[1:]
    delay, loop = float(milliseconds) / 1000, asyncio.new_event_loop()
    with open(counter, "r+b") as file:
        trips = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
    loop.run_until_complete(loop.create_server(Client, HOST, int(port), backlog=2000))
    loop.run_forever()
