from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GenerateRequest(_message.Message):
    __slots__ = ("keep", "tokens", "max_tokens", "temperature", "stop_tokens", "min_version", "seed", "top_p", "top_k", "routes_from")
    KEEP_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FROM_FIELD_NUMBER: _ClassVar[int]
    keep: int
    tokens: bytes
    max_tokens: int
    temperature: float
    stop_tokens: _containers.RepeatedScalarFieldContainer[int]
    min_version: int
    seed: int
    top_p: float
    top_k: int
    routes_from: int
    def __init__(self, keep: _Optional[int] = ..., tokens: _Optional[bytes] = ..., max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., stop_tokens: _Optional[_Iterable[int]] = ..., min_version: _Optional[int] = ..., seed: _Optional[int] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., routes_from: _Optional[int] = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ("tokens", "logprobs", "versions", "finish", "weights_seconds", "queue_seconds", "routes", "routed")
    class Finish(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FINISH_UNSPECIFIED: _ClassVar[GenerateResponse.Finish]
        FINISH_STOP: _ClassVar[GenerateResponse.Finish]
        FINISH_LENGTH: _ClassVar[GenerateResponse.Finish]
    FINISH_UNSPECIFIED: GenerateResponse.Finish
    FINISH_STOP: GenerateResponse.Finish
    FINISH_LENGTH: GenerateResponse.Finish
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FIELD_NUMBER: _ClassVar[int]
    ROUTED_FIELD_NUMBER: _ClassVar[int]
    tokens: bytes
    logprobs: bytes
    versions: bytes
    finish: GenerateResponse.Finish
    weights_seconds: float
    queue_seconds: float
    routes: bytes
    routed: int
    def __init__(self, tokens: _Optional[bytes] = ..., logprobs: _Optional[bytes] = ..., versions: _Optional[bytes] = ..., finish: _Optional[_Union[GenerateResponse.Finish, str]] = ..., weights_seconds: _Optional[float] = ..., queue_seconds: _Optional[float] = ..., routes: _Optional[bytes] = ..., routed: _Optional[int] = ...) -> None: ...
