from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Episode(_message.Message):
    __slots__ = ("group", "index", "status", "reward", "reward_parts", "error", "segments", "messages_json", "turns", "attempts", "spans", "counts", "replies", "tool_errors", "cut_off_by", "answer", "tools_json")
    class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATUS_UNSPECIFIED: _ClassVar[Episode.Status]
        STATUS_COMPLETED: _ClassVar[Episode.Status]
        STATUS_MAX_TURNS: _ClassVar[Episode.Status]
        STATUS_TRUNCATED: _ClassVar[Episode.Status]
        STATUS_TIMEOUT: _ClassVar[Episode.Status]
        STATUS_ERROR: _ClassVar[Episode.Status]
    STATUS_UNSPECIFIED: Episode.Status
    STATUS_COMPLETED: Episode.Status
    STATUS_MAX_TURNS: Episode.Status
    STATUS_TRUNCATED: Episode.Status
    STATUS_TIMEOUT: Episode.Status
    STATUS_ERROR: Episode.Status
    class RewardPartsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class CountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class ToolErrorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class CutOffByEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    GROUP_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    REWARD_PARTS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_JSON_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    TOOL_ERRORS_FIELD_NUMBER: _ClassVar[int]
    CUT_OFF_BY_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    TOOLS_JSON_FIELD_NUMBER: _ClassVar[int]
    group: int
    index: int
    status: Episode.Status
    reward: float
    reward_parts: _containers.ScalarMap[str, float]
    error: str
    segments: _containers.RepeatedCompositeFieldContainer[Segment]
    messages_json: str
    turns: int
    attempts: int
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    counts: _containers.ScalarMap[str, int]
    replies: _containers.RepeatedCompositeFieldContainer[Reply]
    tool_errors: _containers.ScalarMap[str, int]
    cut_off_by: _containers.ScalarMap[str, int]
    answer: str
    tools_json: str
    def __init__(self, group: _Optional[int] = ..., index: _Optional[int] = ..., status: _Optional[_Union[Episode.Status, str]] = ..., reward: _Optional[float] = ..., reward_parts: _Optional[_Mapping[str, float]] = ..., error: _Optional[str] = ..., segments: _Optional[_Iterable[_Union[Segment, _Mapping]]] = ..., messages_json: _Optional[str] = ..., turns: _Optional[int] = ..., attempts: _Optional[int] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., counts: _Optional[_Mapping[str, int]] = ..., replies: _Optional[_Iterable[_Union[Reply, _Mapping]]] = ..., tool_errors: _Optional[_Mapping[str, int]] = ..., cut_off_by: _Optional[_Mapping[str, int]] = ..., answer: _Optional[str] = ..., tools_json: _Optional[str] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("segment", "start", "end", "parent", "message", "text", "finish", "reward")
    class Finish(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FINISH_UNSPECIFIED: _ClassVar[Reply.Finish]
        FINISH_STOP: _ClassVar[Reply.Finish]
        FINISH_LENGTH: _ClassVar[Reply.Finish]
    FINISH_UNSPECIFIED: Reply.Finish
    FINISH_STOP: Reply.Finish
    FINISH_LENGTH: Reply.Finish
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    segment: int
    start: int
    end: int
    parent: int
    message: int
    text: str
    finish: Reply.Finish
    reward: float
    def __init__(self, segment: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., parent: _Optional[int] = ..., message: _Optional[int] = ..., text: _Optional[str] = ..., finish: _Optional[_Union[Reply.Finish, str]] = ..., reward: _Optional[float] = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("tokens", "logprobs", "versions", "messages_json", "teacher_logprobs", "tools_json", "routes", "routes_start")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_JSON_FIELD_NUMBER: _ClassVar[int]
    TEACHER_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOOLS_JSON_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FIELD_NUMBER: _ClassVar[int]
    ROUTES_START_FIELD_NUMBER: _ClassVar[int]
    tokens: bytes
    logprobs: bytes
    versions: bytes
    messages_json: str
    teacher_logprobs: bytes
    tools_json: str
    routes: bytes
    routes_start: int
    def __init__(self, tokens: _Optional[bytes] = ..., logprobs: _Optional[bytes] = ..., versions: _Optional[bytes] = ..., messages_json: _Optional[str] = ..., teacher_logprobs: _Optional[bytes] = ..., tools_json: _Optional[str] = ..., routes: _Optional[bytes] = ..., routes_start: _Optional[int] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("name", "start", "end", "detail")
    NAME_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    name: str
    start: float
    end: float
    detail: str
    def __init__(self, name: _Optional[str] = ..., start: _Optional[float] = ..., end: _Optional[float] = ..., detail: _Optional[str] = ...) -> None: ...
