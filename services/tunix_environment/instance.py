"""Answers the contract's requests from one instance of a user's environment class.

Plain methods run in a thread and `async` ones on the caller's loop. An instance that was built is
closed exactly once, provided that `close` is awaited.
"""

import asyncio
import contextlib
import copy
import functools
import inspect
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any

from tunix_common.agents.records import LAST_REPLY, ReplyInfo
from tunix_common.environments import (
    ProgramEnvironment,
    ToolEnvironment,
)
from tunix_common.environments.base import ServerFull, score
from tunix_common.environments.program import call_program
from tunix_common.environments.styles import batched_task, distributed_arguments, tunix_action
from tunix_common.episodes import MAX_SHOWN_ANSWER
from tunix_common.protos.environment_pb2 import (
    Busy,
    Finish,
    ModelReply,
    Outcome,
    PlayRequest,
    PlayResponse,
    Reset,
    Result,
    Step,
    Timing,
)
from tunix_common.rpc.values import decode_action
from tunix_common.user_code import calls
from tunix_common.user_code.conversion import to_text
from tunix_common.user_code.tasks import SharedTask
from tunix_environment import outcomes
from tunix_environment.loading import EnvironmentClass
from tunix_environment.program import ProgramRun

# How long `close` waits for a plain method that is still running. A reset gets longer, because what
# it acquires after `close` is never freed. A step may be stuck on the very thing that `close` ends.
RESET_GRACE_SECONDS = 60.0
STEP_GRACE_SECONDS = 2.0

_KINDS = {"tool": Timing.KIND_TOOL, "reward": Timing.KIND_REWARD}


class Instance:
    """One episode's instance of the user's class. `reset` builds it."""

    def __init__(self, hosted: EnvironmentClass, thread: calls.OwnThread | None = None) -> None:
        """Plain methods run in `thread`, if one is given."""
        self._hosted = hosted
        self._thread = thread
        self._closed: Future[None] = Future()
        self._scope: calls.Scope | None = None
        self._env: Any = None
        self._running: Future[Any] | None = None
        self._grace: float | None = None
        self._steps_left = 0
        self._reply: ReplyInfo | None = None
        self._program: ProgramRun | None = None

    async def answer(self, request: PlayRequest) -> PlayResponse:
        """For a Reset, a Step or a Finish."""
        if request.HasField("reset"):
            try:
                return PlayResponse(outcome=await self.reset(request.reset))
            except ServerFull:
                return PlayResponse(busy=Busy())
        if request.HasField("step"):
            return PlayResponse(outcome=await self.step(request.step))
        return PlayResponse(result=await self.finish(request.finish.reason))

    async def run(self) -> AsyncGenerator[PlayResponse, None]:
        """Answers a Run: yields the program's calls, for `deliver` to answer, and then its Outcome."""
        assert self._scope is not None
        start = time.monotonic()
        self._program = program = ProgramRun(self._hosted.endpoint, self._solve)
        async with contextlib.aclosing(program.calls()) as model_calls:
            async for call in model_calls:
                yield PlayResponse(model_call=call)
        scored = await self._call(functools.partial(score, self._env, program.answer))
        reward, parts = outcomes.read_reward(scored)
        answer = to_text(program.answer)[-MAX_SHOWN_ANSWER:]
        outcome = Outcome(text=answer, reward=reward, reward_parts=parts, terminated=True)
        outcome.timings.extend(self._timings(start))
        yield PlayResponse(outcome=outcome)

    async def deliver(self, reply: ModelReply) -> None:
        if self._program:
            self._program.deliver(reply)

    async def _solve(self, base_url: str, api_key: str) -> Any:
        solve = functools.partial(self._env.solve, base_url, api_key)
        with self._in_scope():
            # The built-in method never blocks, and a subclass's is the user's program.
            is_built_in = type(self._env).solve is ProgramEnvironment.solve
            return await (solve() if is_built_in else call_program(solve))

    async def reset(self, reset: Reset) -> Outcome:
        self._scope = calls.Scope(asyncio.get_running_loop())
        if self._thread is None and not (self._hosted.is_program or _is_async(self._hosted.cls)):
            self._thread = calls.OwnThread()
            threading.Thread(target=self._thread.serve, args=[self._closed], daemon=True).start()
        await self._call(functools.partial(self._build, reset))
        self._grace = RESET_GRACE_SECONDS
        returned = await self._call(self._env.reset)
        outcome = await self._encode(functools.partial(outcomes.first_outcome, self._env), returned)
        outcome.calls_model = self._hosted.is_program
        self._grace, self._steps_left = STEP_GRACE_SECONDS, outcome.max_steps
        return outcome

    async def step(self, step: Step) -> Outcome:
        assert self._scope is not None
        start, action = time.monotonic(), decode_action(step)
        if self._hosted.task_style != "plain":
            action = tunix_action(action)
        if step.HasField("reply"):
            self._reply = ReplyInfo(step.reply.tokens, step.reply.cut_off)
        self._scope.timings.clear()
        # A step that only waits for tools does so in another thread, to outlive one that hangs.
        elsewhere = calls.THREADS if _only_runs_tools(self._env, step) else None
        returned = await self._call(functools.partial(self._env.step, action), elsewhere)
        outcomes.check_step(returned)
        # A plain step may pass on what an `async` reward function gave it.
        with self._in_scope():
            returned = (returned[0], await calls.settle(returned[1]), *returned[2:])
        self._steps_left -= 1
        out_of_steps = getattr(self._env, "_out_of_steps", False)
        outcome = await self._encode(
            functools.partial(outcomes.step_outcome, out_of_steps), returned
        )
        # The client counts the steps itself, but cannot know that `max_steps` has since been lowered.
        outcome.truncated |= out_of_steps and self._steps_left != 0
        outcome.timings.extend(self._timings(start))
        return outcome

    def _timings(self, start: float) -> list[Timing]:
        assert self._scope is not None
        return [
            Timing(
                kind=_KINDS[t.kind],
                name=t.name,
                start=t.start - start,
                seconds=t.end - t.start,
                error=t.error,
            )
            for t in self._scope.timings
        ]

    async def finish(self, reason: "Finish.Reason") -> Result:
        """The final reward is asked for whatever the reason, so work cut short is graded too."""
        if (grade := getattr(self._env, "final_reward_fn", None)) is None:
            return Result()
        reward, parts = outcomes.read_reward(await self._call(grade))
        return Result(reward=reward, reward_parts=parts)

    async def close(self) -> None:
        if self._scope is None:
            return
        self._scope.end()
        try:
            if self._running and not await _ends(self._running, self._grace):
                self._thread = None
            if self._thread:
                self._thread.abandon()  # A tool may still be running in it.
            env, self._env = self._env, None
            self._scope = calls.Scope(self._scope.loop)
            if hasattr(env, "close"):
                await self._call(env.close)
        finally:
            self._closed.cancel()

    def _build(self, reset: Reset) -> None:
        self._shared_task = SharedTask.of(reset.task_json)
        hosted, task = self._hosted, self._shared_task.copy()
        env = hosted.cls.__new__(hosted.cls)
        if not hasattr(getattr(hosted.cls, "seed", None), "__get__"):
            env.seed = reset.seed
        args = copy.deepcopy(hosted.args) | {key: _fresh(v) for key, v in hosted.code.items()}
        if hosted.task_style == "tunix_dist":
            env.__init__(**args | task | distributed_arguments(reset))
        else:
            task = batched_task(task) if hosted.task_style == "tunix" else task
            env.__init__(task, group_id=reset.group_id, pair_index=reset.pair_index, **args)
        self._env = env
        if callable(getattr(env, "reward_fn", None)):
            with contextlib.suppress(AttributeError):
                env.reward_fn = _TimedReward(env.reward_fn)

    async def _encode(self, encode: Callable[[Any], Outcome], returned: Any) -> Outcome:
        """Encodes text at once, and anything else in a thread: a large array takes seconds."""
        match returned:
            case (str() | None, *_, dict(info)) if not info:
                return encode(returned)
        outcome: Outcome = await self._call(functools.partial(encode, returned))
        return outcome

    async def _call(self, method: Callable[[], Any], threads: Executor | None = None) -> Any:
        with self._in_scope():
            if inspect.iscoroutinefunction(method):
                return await calls.settle(method())
            self._running = calls.submit(method, threads or self._thread or calls.THREADS)
            return await calls.settle(await asyncio.wrap_future(self._running))

    @contextlib.contextmanager
    def _in_scope(self) -> Iterator[None]:
        """Lets the user's code in the block find its episode's scope, thread and last reply."""
        scope, reply = calls.SCOPE.set(self._scope), LAST_REPLY.set(self._reply)
        thread = calls.OWN_THREAD.set(self._thread)
        try:
            yield
        finally:
            calls.SCOPE.reset(scope)
            LAST_REPLY.reset(reply)
            calls.OWN_THREAD.reset(thread)


class _TimedReward:
    """Stands in for a `reward_fn`, so that it shows on the timeline whichever class calls it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function
        self._name = str(getattr(function, "__name__", "reward_fn"))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with calls.timed("reward", self._name):
            reward = self.__wrapped__(*args, **kwargs)
        return self._later(reward) if inspect.isawaitable(reward) else reward

    async def _later(self, reward: Awaitable[Any]) -> Any:
        with calls.timed("reward", self._name):
            return await reward


def _is_async(cls: Any) -> bool:
    return any(
        inspect.iscoroutinefunction(getattr(cls, name, None)) for name in ("step", "_step_impl")
    )


def _only_runs_tools(env: Any, step: Step) -> bool:
    """Whether none of the user's code but tools will run in this step."""
    is_built_in = all(
        getattr(type(env), name, None) is getattr(ToolEnvironment, name)
        for name in ("step", "_step_impl")
    )
    names = [call.name for call in step.tool_calls.calls]
    return is_built_in and bool(names) and "finish" not in names


def _fresh(code: Any) -> Any:
    """A list or dict of tools is copied, so that no episode can change another's."""
    return code.copy() if isinstance(code, list | dict) else code


async def _ends(running: Future[Any], seconds: float | None) -> bool:
    """Waits at most this long for a call, and returns whether it has ended."""
    if not running.done():
        waiting = asyncio.wrap_future(running)
        await asyncio.wait([waiting], timeout=seconds)
        if not waiting.cancel() and not waiting.cancelled():
            waiting.exception()  # Fetched, or asyncio would log it as never retrieved.
    return running.done()
