from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PlayRequest(_message.Message):
    __slots__ = ("reset", "step", "finish", "run", "model_reply")
    RESET_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    MODEL_REPLY_FIELD_NUMBER: _ClassVar[int]
    reset: Reset
    step: Step
    finish: Finish
    run: Run
    model_reply: ModelReply
    def __init__(self, reset: _Optional[_Union[Reset, _Mapping]] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ..., run: _Optional[_Union[Run, _Mapping]] = ..., model_reply: _Optional[_Union[ModelReply, _Mapping]] = ...) -> None: ...

class PlayResponse(_message.Message):
    __slots__ = ("outcome", "result", "busy", "model_call")
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    MODEL_CALL_FIELD_NUMBER: _ClassVar[int]
    outcome: Outcome
    result: Result
    busy: Busy
    model_call: ModelCall
    def __init__(self, outcome: _Optional[_Union[Outcome, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., busy: _Optional[_Union[Busy, _Mapping]] = ..., model_call: _Optional[_Union[ModelCall, _Mapping]] = ...) -> None: ...

class Reset(_message.Message):
    __slots__ = ("environment", "task_json", "group_id", "pair_index", "seed", "group_size", "policy_version")
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    TASK_JSON_FIELD_NUMBER: _ClassVar[int]
    GROUP_ID_FIELD_NUMBER: _ClassVar[int]
    PAIR_INDEX_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    POLICY_VERSION_FIELD_NUMBER: _ClassVar[int]
    environment: str
    task_json: str
    group_id: int
    pair_index: int
    seed: int
    group_size: int
    policy_version: int
    def __init__(self, environment: _Optional[str] = ..., task_json: _Optional[str] = ..., group_id: _Optional[int] = ..., pair_index: _Optional[int] = ..., seed: _Optional[int] = ..., group_size: _Optional[int] = ..., policy_version: _Optional[int] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("text", "tool_calls", "json", "reply")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    text: str
    tool_calls: ToolCalls
    json: str
    reply: ReplyInfo
    def __init__(self, text: _Optional[str] = ..., tool_calls: _Optional[_Union[ToolCalls, _Mapping]] = ..., json: _Optional[str] = ..., reply: _Optional[_Union[ReplyInfo, _Mapping]] = ...) -> None: ...

class ReplyInfo(_message.Message):
    __slots__ = ("tokens", "cut_off")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CUT_OFF_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    cut_off: bool
    def __init__(self, tokens: _Optional[int] = ..., cut_off: _Optional[bool] = ...) -> None: ...

class ToolCalls(_message.Message):
    __slots__ = ("calls",)
    CALLS_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    def __init__(self, calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ...) -> None: ...

class ToolCall(_message.Message):
    __slots__ = ("id", "name", "arguments_json")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_JSON_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    arguments_json: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., arguments_json: _Optional[str] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("text", "json", "reward", "terminated", "truncated", "info_json", "reward_parts", "tool_schemas_json", "max_steps", "timings", "calls_model")
    class RewardPartsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    TEXT_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    TERMINATED_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    INFO_JSON_FIELD_NUMBER: _ClassVar[int]
    REWARD_PARTS_FIELD_NUMBER: _ClassVar[int]
    TOOL_SCHEMAS_JSON_FIELD_NUMBER: _ClassVar[int]
    MAX_STEPS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    CALLS_MODEL_FIELD_NUMBER: _ClassVar[int]
    text: str
    json: str
    reward: float
    terminated: bool
    truncated: bool
    info_json: str
    reward_parts: _containers.ScalarMap[str, float]
    tool_schemas_json: _containers.RepeatedScalarFieldContainer[str]
    max_steps: int
    timings: _containers.RepeatedCompositeFieldContainer[Timing]
    calls_model: bool
    def __init__(self, text: _Optional[str] = ..., json: _Optional[str] = ..., reward: _Optional[float] = ..., terminated: _Optional[bool] = ..., truncated: _Optional[bool] = ..., info_json: _Optional[str] = ..., reward_parts: _Optional[_Mapping[str, float]] = ..., tool_schemas_json: _Optional[_Iterable[str]] = ..., max_steps: _Optional[int] = ..., timings: _Optional[_Iterable[_Union[Timing, _Mapping]]] = ..., calls_model: _Optional[bool] = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ModelCall(_message.Message):
    __slots__ = ("id", "messages_json", "tool_schemas_json", "no_tool_calls", "prefill", "max_tokens", "stop", "untrained", "count_only", "temperature", "ignored")
    ID_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_JSON_FIELD_NUMBER: _ClassVar[int]
    TOOL_SCHEMAS_JSON_FIELD_NUMBER: _ClassVar[int]
    NO_TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    UNTRAINED_FIELD_NUMBER: _ClassVar[int]
    COUNT_ONLY_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    IGNORED_FIELD_NUMBER: _ClassVar[int]
    id: int
    messages_json: str
    tool_schemas_json: _containers.RepeatedScalarFieldContainer[str]
    no_tool_calls: bool
    prefill: str
    max_tokens: int
    stop: _containers.RepeatedScalarFieldContainer[str]
    untrained: bool
    count_only: bool
    temperature: float
    ignored: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[int] = ..., messages_json: _Optional[str] = ..., tool_schemas_json: _Optional[_Iterable[str]] = ..., no_tool_calls: _Optional[bool] = ..., prefill: _Optional[str] = ..., max_tokens: _Optional[int] = ..., stop: _Optional[_Iterable[str]] = ..., untrained: _Optional[bool] = ..., count_only: _Optional[bool] = ..., temperature: _Optional[float] = ..., ignored: _Optional[_Iterable[str]] = ...) -> None: ...

class ModelReply(_message.Message):
    __slots__ = ("id", "refusal", "text", "reasoning", "tool_calls", "finish", "stop", "prompt_tokens", "reply_tokens")
    class Finish(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FINISH_UNSPECIFIED: _ClassVar[ModelReply.Finish]
        FINISH_END: _ClassVar[ModelReply.Finish]
        FINISH_STOP_TEXT: _ClassVar[ModelReply.Finish]
        FINISH_LENGTH: _ClassVar[ModelReply.Finish]
    FINISH_UNSPECIFIED: ModelReply.Finish
    FINISH_END: ModelReply.Finish
    FINISH_STOP_TEXT: ModelReply.Finish
    FINISH_LENGTH: ModelReply.Finish
    ID_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REPLY_TOKENS_FIELD_NUMBER: _ClassVar[int]
    id: int
    refusal: Refusal
    text: str
    reasoning: str
    tool_calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    finish: ModelReply.Finish
    stop: str
    prompt_tokens: int
    reply_tokens: int
    def __init__(self, id: _Optional[int] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., text: _Optional[str] = ..., reasoning: _Optional[str] = ..., tool_calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ..., finish: _Optional[_Union[ModelReply.Finish, str]] = ..., stop: _Optional[str] = ..., prompt_tokens: _Optional[int] = ..., reply_tokens: _Optional[int] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("reason", "message")
    class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        REASON_UNSPECIFIED: _ClassVar[Refusal.Reason]
        REASON_INVALID: _ClassVar[Refusal.Reason]
        REASON_CONTEXT_FULL: _ClassVar[Refusal.Reason]
        REASON_MAX_TURNS: _ClassVar[Refusal.Reason]
    REASON_UNSPECIFIED: Refusal.Reason
    REASON_INVALID: Refusal.Reason
    REASON_CONTEXT_FULL: Refusal.Reason
    REASON_MAX_TURNS: Refusal.Reason
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    reason: Refusal.Reason
    message: str
    def __init__(self, reason: _Optional[_Union[Refusal.Reason, str]] = ..., message: _Optional[str] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("reason",)
    class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        REASON_UNSPECIFIED: _ClassVar[Finish.Reason]
        REASON_COMPLETED: _ClassVar[Finish.Reason]
        REASON_MAX_TURNS: _ClassVar[Finish.Reason]
        REASON_TRUNCATED: _ClassVar[Finish.Reason]
    REASON_UNSPECIFIED: Finish.Reason
    REASON_COMPLETED: Finish.Reason
    REASON_MAX_TURNS: Finish.Reason
    REASON_TRUNCATED: Finish.Reason
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: Finish.Reason
    def __init__(self, reason: _Optional[_Union[Finish.Reason, str]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("reward", "reward_parts")
    class RewardPartsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    REWARD_FIELD_NUMBER: _ClassVar[int]
    REWARD_PARTS_FIELD_NUMBER: _ClassVar[int]
    reward: float
    reward_parts: _containers.ScalarMap[str, float]
    def __init__(self, reward: _Optional[float] = ..., reward_parts: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Busy(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Timing(_message.Message):
    __slots__ = ("kind", "name", "start", "seconds", "error")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Timing.Kind]
        KIND_TOOL: _ClassVar[Timing.Kind]
        KIND_REWARD: _ClassVar[Timing.Kind]
    KIND_UNSPECIFIED: Timing.Kind
    KIND_TOOL: Timing.Kind
    KIND_REWARD: Timing.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    kind: Timing.Kind
    name: str
    start: float
    seconds: float
    error: str
    def __init__(self, kind: _Optional[_Union[Timing.Kind, str]] = ..., name: _Optional[str] = ..., start: _Optional[float] = ..., seconds: _Optional[float] = ..., error: _Optional[str] = ...) -> None: ...
