"""tunixctl check-env"""

import asyncio
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunix_common.errors import InputError
from tunix_common.terminal import printable
from tunix_console.commands.credentials import takes_credentials

if TYPE_CHECKING:
    from tunix_common.config import Credentials


@takes_credentials
def check_env(
    address: Annotated[str, typer.Argument(metavar="ADDRESS", help="The server, as host:port.")],
    credentials: "Credentials",
    task: Annotated[str, typer.Option(help="A task that it can play, as a JSON object.")] = "{}",
    name: Annotated[str, typer.Option(help="The environment's name, if it hosts several.")] = "",
    action_json: Annotated[
        str | None, typer.Option(help="An action to play, if it takes neither text nor tool calls.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds to wait for an answer.")] = 30,
) -> None:
    """Test a server against the environment contract, and say what is wrong."""
    import pydantic

    from tunix_common.config.base import Address
    from tunix_common.protos.environment_pb2 import Step
    from tunix_common.rpc.channels import connect_remote
    from tunix_console.conformance.checks import Checks

    try:
        pydantic.TypeAdapter(Address).validate_python(address)
    except ValueError:
        raise InputError(f"ADDRESS: expected `host:port`, found `{address}`.") from None
    if not isinstance(_json("--task", task), dict):
        raise InputError(f"--task: expected a JSON object, found {task}.")
    if action_json is not None:
        _json("--action-json", action_json)
    action = None if action_json is None else Step(json=action_json)

    async def passes() -> bool:
        faults = 0
        async with connect_remote(address, credentials=credentials) as channel:
            async for check, fault in Checks(channel, name, task, action, timeout).run():
                print(
                    printable(f"FAIL  {check}: {fault}" if fault else f"ok    {check}"), flush=True
                )
                if fault is not None:
                    faults += 1
        return not faults

    if not asyncio.run(passes()):
        raise typer.Exit(1)
    print(f"{address} keeps the contract.")


def _json(option: str, text: str) -> Any:
    from tunix_common.rpc.limits import parse_json

    try:
        return parse_json(text)
    except ValueError as error:
        raise InputError(f"{option}: {text} is not JSON: {error}.") from None
