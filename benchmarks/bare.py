"""The yardstick for broker and rollout: a gRPC server that does the least, and parses nothing."""

import asyncio
import sqlite3
import sys

import grpc

from tunix_broker.store.database import PAGE_BYTES

APPEND, ECHO = "/Bare/Append", "/Bare/Echo"


async def _serve(database: str, address: str) -> None:
    db = sqlite3.connect(database)
    db.executescript(
        f"""PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
            CREATE TABLE bodies (body BLOB);"""
    )

    async def append(requests, context) -> None:
        """Like the broker, answers each message once it is on disk."""
        async for request in requests:
            with db:
                db.execute("INSERT INTO bodies VALUES (?)", (request,))
            await context.write(b"stored")

    async def echo(requests, context) -> None:
        async for request in requests:
            await context.write(request)

    methods = {
        "Append": grpc.stream_stream_rpc_method_handler(append),
        "Echo": grpc.stream_stream_rpc_method_handler(echo),
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("Bare", methods)],
        options=[
            ("grpc.server.max_pending_requests", 100_000),
            ("grpc.server.max_pending_requests_hard_limit", 100_000),
        ],
    )
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
