"""The client of an OpenAI-compatible API, for a judge or an evaluated model that is served elsewhere."""

import asyncio
import contextlib
import os
import random
import re
import urllib.parse
import urllib.request
from collections.abc import Mapping
from typing import Any, Self

import aiohttp

from tunix_common.config.pipeline import ApiConfig, Sampling
from tunix_common.errors import InputError
from tunix_common.outages import first_line, may_pass
from tunix_common.rpc.auth.secrets import TokenFile
from tunix_common.rpc.limits import MAX_HTTP_REQUEST_BYTES, parse_json
from tunix_rollout.api_replies import ApiError, Completion, read_completion, sampling_keys
from tunix_rollout.tokens.reply_tree import NoRoom

_KEY_VARIABLE = "OPENAI_API_KEY"
_FIRST_PAUSE, _LONGEST_PAUSE = 1, 60
_CONNECT_SECONDS = 10
_LISTED_MODELS = 20
# As OpenAI, vLLM, SGLang, llama.cpp and Anthropic word it.
_CONTEXT_FULL = re.compile(r"context[ _](length|size|window)|prompt is too long", re.IGNORECASE)


class _Failed(ApiError):
    """One attempt has failed. `status` is None if no answer came."""

    def __init__(self, message: str, status: int | None = None, retry_after: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.pause = float(retry_after) if re.fullmatch(r"\d+(\.\d+)?", retry_after) else 0

    @property
    def is_worth_retrying(self) -> bool:
        # OpenAI answers 429 for an account that has run out of credit, too.
        return self.status is None or (
            may_pass(self.status) and "insufficient_quota" not in str(self)
        )


class ApiClient:
    """Calls Chat Completions, inside an `async with` block. One serves all of a worker's episodes."""

    def __init__(self, config: ApiConfig, workers: int = 1, section: str = "eval.api") -> None:
        """The `workers` share `max_calls`. `section` is where the run file has `config`."""
        self._config = config
        self._section = section
        self._key_file = TokenFile(config.key_file) if config.key_file else None
        if not re.fullmatch("[!-~]*", self._key):
            raise InputError(f"{_KEY_VARIABLE} holds a space or a character that no key has.")
        self._places = asyncio.Semaphore(max(config.max_calls // workers, 1))
        self._limit_name = "max_tokens"
        self._proxy = _proxy_for(config.url)
        self._session: aiohttp.ClientSession

    async def __aenter__(self) -> Self:
        timeout = aiohttp.ClientTimeout(total=self._config.timeout, sock_connect=_CONNECT_SECONDS)
        connector = aiohttp.TCPConnector(limit=0)
        self._session = aiohttp.ClientSession(timeout=timeout, connector=connector)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @property
    def _key(self) -> str:
        return self._key_file.tokens[0] if self._key_file else os.getenv(_KEY_VARIABLE, "").strip()

    async def complete(self, keys: Mapping[str, Any], max_tokens: int) -> Completion:
        """Raises NoRoom if the prompt is too long for the server, and ApiError for any other failure."""
        try:
            return await self._persist(keys, max_tokens, if_silent=True)
        except _Failed as failure:
            if failure.status in (400, 413) and _CONTEXT_FULL.search(str(failure)):
                raise NoRoom("more tokens than the server takes") from None
            raise ApiError(f"the API {failure}") from None

    async def check(self, sampling: Sampling) -> None:
        """Makes one short call. Raises InputError, with the cure, if no episode could be played."""
        keys = {"messages": [{"role": "user", "content": "Hi"}], **sampling_keys(sampling)}
        try:
            await self._persist(keys, max_tokens=16, if_silent=False)
        except _Failed as failure:
            url, cure = self._config.url, await self._cure(failure)
            raise InputError(
                f"{self._section}: {url} {str(failure).rstrip('.')}. {cure}".strip()
            ) from None

    async def _cure(self, failure: _Failed) -> str:
        config = self._config
        if failure.status in (401, 403):
            if self._key:
                return f"Check the key in {config.key_file or _KEY_VARIABLE}."
            return (
                f"Put a key in {_KEY_VARIABLE}, or in a file that {self._section}.key_file names."
            )
        if failure.status and may_pass(failure.status):
            return ""
        served = await self._served_models() if failure.status else []
        if served and config.model not in served:
            more = ", ..." if len(served) > _LISTED_MODELS else "."
            return (
                f"Check {self._section}.model. It lists {', '.join(served[:_LISTED_MODELS])}{more}"
            )
        if failure.status in (400, 422) and (named := re.search(r"top_[pk]", str(failure))):
            return f"Leave out eval.{named[0]}."
        if failure.status in (400, 422) or served:
            return ""
        return f"Check {self._section}.url, which usually ends in /v1, and {self._section}.model."

    async def _served_models(self) -> list[str]:
        with contextlib.suppress(_Failed, KeyError, TypeError):
            return sorted(str(model["id"]) for model in (await self._request("/models"))["data"])
        return []

    async def _persist(
        self, keys: Mapping[str, Any], max_tokens: int, if_silent: bool
    ) -> Completion:
        # A call keeps its place while it pauses, so that a server that is overloaded gets fewer.
        async with self._places:
            retries = 0
            while True:
                try:
                    return await self._attempt(keys, max_tokens)
                except _Failed as failure:
                    is_hopeless = not failure.is_worth_retrying or not (failure.status or if_silent)
                    if is_hopeless or retries == self._config.retries:
                        raise
                    pause = max(failure.pause, _FIRST_PAUSE * 2**retries * random.uniform(0.5, 1))
                await asyncio.sleep(min(pause, _LONGEST_PAUSE))
                retries += 1

    async def _attempt(self, keys: Mapping[str, Any], max_tokens: int) -> Completion:
        name = self._limit_name
        body = {**keys, "model": self._config.model, name: max_tokens}
        try:
            answer = await self._request("/chat/completions", body)
        except _Failed as failure:
            # Some servers know only the older name, and OpenAI's reasoning models only the newer.
            wants_newer = failure.status == 400 and "max_completion_tokens" in str(failure)
            if name != "max_tokens" or not wants_newer or _CONTEXT_FULL.search(str(failure)):
                raise
            self._limit_name = "max_completion_tokens"
            return await self._attempt(keys, max_tokens)
        try:
            return read_completion(answer)
        except ValueError as error:
            raise _Failed(f"answers with {error}: {self._quoted(answer)}", 200) from None

    async def _request(self, path: str, body: Any = None) -> Any:
        key = self._key
        try:
            # A redirect is not followed, since the prompts and the key are for this address alone.
            async with self._session.request(
                "GET" if body is None else "POST",
                self._config.url + path,
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                proxy=self._proxy,
                allow_redirects=False,
            ) as response:
                text = await _read(response)
        except aiohttp.ClientError as error:
            raise _Failed(f"does not answer: {self._quoted(first_line(error))}") from None
        except TimeoutError:
            limit = f"{self._section}.timeout ({self._config.timeout:g} s)"
            raise _Failed(f"does not answer within {limit}") from None
        try:
            answer = parse_json(text)
        except ValueError:
            answer = text
        if response.status != 200:
            said = self._quoted(
                _error_in(answer) or response.headers.get("Location") or response.reason
            )
            retry_after = response.headers.get("Retry-After", "")
            raise _Failed(f"answers {response.status}: {said}", response.status, retry_after)
        return answer

    def _quoted(self, said: object) -> str:
        """A server's words end up in the log, and some repeat the key that they refuse."""
        text = " ".join(str(said).split())
        return (text.replace(self._key, "[the key]") if self._key else text)[:500]


async def _read(response: aiohttp.ClientResponse) -> str:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > MAX_HTTP_REQUEST_BYTES:
            raise _Failed(f"answers with over {MAX_HTTP_REQUEST_BYTES:,} bytes", response.status)
    return body.decode(errors="replace")


def _error_in(answer: Any) -> Any:
    match answer:
        case {"error": {"message": str(message), "code": str(code)}}:
            return f"{message} ({code})"
        case (
            {"error": {"message": str(message)}}
            | {"error": str(message)}
            | {"message": str(message)}
        ):
            return message
    return answer


def _proxy_for(url: str) -> str | None:
    """From HTTPS_PROXY and the like. aiohttp's own reading of them would add logins from .netrc."""
    parts = urllib.parse.urlsplit(url)
    host = parts.hostname or ""
    if host in ("localhost", "::1") or host.startswith("127.") or urllib.request.proxy_bypass(host):
        return None
    return urllib.request.getproxies().get(parts.scheme)
