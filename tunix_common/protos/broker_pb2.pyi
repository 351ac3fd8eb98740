from tunix_common.protos import episode_pb2 as _episode_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CollectRequest(_message.Message):
    __slots__ = ("status", "submit", "lost_host", "scores")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    LOST_HOST_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    status: WorkerStatus
    submit: Submit
    lost_host: Hold
    scores: Scores
    def __init__(self, status: _Optional[_Union[WorkerStatus, _Mapping]] = ..., submit: _Optional[_Union[Submit, _Mapping]] = ..., lost_host: _Optional[_Union[Hold, _Mapping]] = ..., scores: _Optional[_Union[Scores, _Mapping]] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("worker", "capacity", "holds", "sampler_load", "no_sampler", "absent_environments", "leaving", "sampling", "environments", "scorers", "no_teacher")
    class SamplingEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    WORKER_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLER_LOAD_FIELD_NUMBER: _ClassVar[int]
    NO_SAMPLER_FIELD_NUMBER: _ClassVar[int]
    ABSENT_ENVIRONMENTS_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENTS_FIELD_NUMBER: _ClassVar[int]
    SCORERS_FIELD_NUMBER: _ClassVar[int]
    NO_TEACHER_FIELD_NUMBER: _ClassVar[int]
    worker: str
    capacity: int
    holds: _containers.RepeatedCompositeFieldContainer[Hold]
    sampler_load: float
    no_sampler: bool
    absent_environments: _containers.RepeatedScalarFieldContainer[str]
    leaving: bool
    sampling: _containers.ScalarMap[str, str]
    environments: _containers.RepeatedScalarFieldContainer[str]
    scorers: _containers.RepeatedScalarFieldContainer[str]
    no_teacher: bool
    def __init__(self, worker: _Optional[str] = ..., capacity: _Optional[int] = ..., holds: _Optional[_Iterable[_Union[Hold, _Mapping]]] = ..., sampler_load: _Optional[float] = ..., no_sampler: _Optional[bool] = ..., absent_environments: _Optional[_Iterable[str]] = ..., leaving: _Optional[bool] = ..., sampling: _Optional[_Mapping[str, str]] = ..., environments: _Optional[_Iterable[str]] = ..., scorers: _Optional[_Iterable[str]] = ..., no_teacher: _Optional[bool] = ...) -> None: ...

class Hold(_message.Message):
    __slots__ = ("group", "number")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    group: int
    number: int
    def __init__(self, group: _Optional[int] = ..., number: _Optional[int] = ...) -> None: ...

class Submit(_message.Message):
    __slots__ = ("lease", "episode")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    lease: int
    episode: _episode_pb2.Episode
    def __init__(self, lease: _Optional[int] = ..., episode: _Optional[_Union[_episode_pb2.Episode, _Mapping]] = ...) -> None: ...

class CollectResponse(_message.Message):
    __slots__ = ("lease", "receipt", "revoke")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    REVOKE_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    receipt: Receipt
    revoke: Hold
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., receipt: _Optional[_Union[Receipt, _Mapping]] = ..., revoke: _Optional[_Union[Hold, _Mapping]] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("hold", "indices", "environment", "task_json", "seed", "version", "evaluation", "suspect", "scoring")
    HOLD_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    TASK_JSON_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    SUSPECT_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    hold: Hold
    indices: _containers.RepeatedScalarFieldContainer[int]
    environment: str
    task_json: str
    seed: int
    version: int
    evaluation: bool
    suspect: bool
    scoring: ScoringOrder
    def __init__(self, hold: _Optional[_Union[Hold, _Mapping]] = ..., indices: _Optional[_Iterable[int]] = ..., environment: _Optional[str] = ..., task_json: _Optional[str] = ..., seed: _Optional[int] = ..., version: _Optional[int] = ..., evaluation: _Optional[bool] = ..., suspect: _Optional[bool] = ..., scoring: _Optional[_Union[ScoringOrder, _Mapping]] = ...) -> None: ...

class ScoringOrder(_message.Message):
    __slots__ = ("episodes", "judge", "teacher")
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    JUDGE_FIELD_NUMBER: _ClassVar[int]
    TEACHER_FIELD_NUMBER: _ClassVar[int]
    episodes: _containers.RepeatedCompositeFieldContainer[_episode_pb2.Episode]
    judge: bool
    teacher: bool
    def __init__(self, episodes: _Optional[_Iterable[_Union[_episode_pb2.Episode, _Mapping]]] = ..., judge: _Optional[bool] = ..., teacher: _Optional[bool] = ...) -> None: ...

class Scores(_message.Message):
    __slots__ = ("hold", "rewards", "teacher_logprobs", "error", "spans")
    HOLD_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    TEACHER_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    hold: Hold
    rewards: _containers.RepeatedScalarFieldContainer[float]
    teacher_logprobs: _containers.RepeatedScalarFieldContainer[bytes]
    error: str
    spans: _containers.RepeatedCompositeFieldContainer[_episode_pb2.Span]
    def __init__(self, hold: _Optional[_Union[Hold, _Mapping]] = ..., rewards: _Optional[_Iterable[float]] = ..., teacher_logprobs: _Optional[_Iterable[bytes]] = ..., error: _Optional[str] = ..., spans: _Optional[_Iterable[_Union[_episode_pb2.Span, _Mapping]]] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("hold", "index", "refusal")
    HOLD_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    hold: Hold
    index: int
    refusal: str
    def __init__(self, hold: _Optional[_Union[Hold, _Mapping]] = ..., index: _Optional[int] = ..., refusal: _Optional[str] = ...) -> None: ...

class TrainRequest(_message.Message):
    __slots__ = ("hello", "consumed", "applied", "saved", "served")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    CONSUMED_FIELD_NUMBER: _ClassVar[int]
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    SERVED_FIELD_NUMBER: _ClassVar[int]
    hello: TrainerHello
    consumed: Consumed
    applied: StepApplied
    saved: Checkpoint
    served: int
    def __init__(self, hello: _Optional[_Union[TrainerHello, _Mapping]] = ..., consumed: _Optional[_Union[Consumed, _Mapping]] = ..., applied: _Optional[_Union[StepApplied, _Mapping]] = ..., saved: _Optional[_Union[Checkpoint, _Mapping]] = ..., served: _Optional[int] = ...) -> None: ...

class TrainerHello(_message.Message):
    __slots__ = ("version", "trainer", "buckets", "applied", "saved", "recipe", "row_costs", "shares_devices")
    class RecipeEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    ROW_COSTS_FIELD_NUMBER: _ClassVar[int]
    SHARES_DEVICES_FIELD_NUMBER: _ClassVar[int]
    version: int
    trainer: str
    buckets: _containers.RepeatedCompositeFieldContainer[Bucket]
    applied: _containers.RepeatedCompositeFieldContainer[StepApplied]
    saved: Checkpoint
    recipe: _containers.ScalarMap[str, str]
    row_costs: RowCosts
    shares_devices: bool
    def __init__(self, version: _Optional[int] = ..., trainer: _Optional[str] = ..., buckets: _Optional[_Iterable[_Union[Bucket, _Mapping]]] = ..., applied: _Optional[_Iterable[_Union[StepApplied, _Mapping]]] = ..., saved: _Optional[_Union[Checkpoint, _Mapping]] = ..., recipe: _Optional[_Mapping[str, str]] = ..., row_costs: _Optional[_Union[RowCosts, _Mapping]] = ..., shares_devices: _Optional[bool] = ...) -> None: ...

class RowCosts(_message.Message):
    __slots__ = ("min_length", "tile")
    MIN_LENGTH_FIELD_NUMBER: _ClassVar[int]
    TILE_FIELD_NUMBER: _ClassVar[int]
    min_length: int
    tile: int
    def __init__(self, min_length: _Optional[int] = ..., tile: _Optional[int] = ...) -> None: ...

class Bucket(_message.Message):
    __slots__ = ("rows", "length", "targets")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    length: int
    targets: int
    def __init__(self, rows: _Optional[int] = ..., length: _Optional[int] = ..., targets: _Optional[int] = ...) -> None: ...

class Consumed(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StepApplied(_message.Message):
    __slots__ = ("step", "metrics", "spans")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    step: int
    metrics: _containers.ScalarMap[str, float]
    spans: _containers.RepeatedCompositeFieldContainer[_episode_pb2.Span]
    def __init__(self, step: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., spans: _Optional[_Iterable[_Union[_episode_pb2.Span, _Mapping]]] = ...) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ("step", "trainer", "folder")
    STEP_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    step: int
    trainer: str
    folder: str
    def __init__(self, step: _Optional[int] = ..., trainer: _Optional[str] = ..., folder: _Optional[str] = ...) -> None: ...

class ListCheckpointsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListCheckpointsResponse(_message.Message):
    __slots__ = ("checkpoints",)
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    checkpoints: _containers.RepeatedCompositeFieldContainer[Checkpoint]
    def __init__(self, checkpoints: _Optional[_Iterable[_Union[Checkpoint, _Mapping]]] = ...) -> None: ...

class TrainResponse(_message.Message):
    __slots__ = ("welcome", "micro_batch", "close", "save", "stop", "retain", "routes")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    RETAIN_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    micro_batch: MicroBatch
    close: CloseStep
    save: Save
    stop: Stop
    retain: Retain
    routes: bytes
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., micro_batch: _Optional[_Union[MicroBatch, _Mapping]] = ..., close: _Optional[_Union[CloseStep, _Mapping]] = ..., save: _Optional[_Union[Save, _Mapping]] = ..., stop: _Optional[_Union[Stop, _Mapping]] = ..., retain: _Optional[_Union[Retain, _Mapping]] = ..., routes: _Optional[bytes] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("published",)
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    published: int
    def __init__(self, published: _Optional[int] = ...) -> None: ...

class MicroBatch(_message.Message):
    __slots__ = ("step", "bucket", "tokens", "positions", "subtree_end", "sources", "targets", "logprobs", "advantages", "weights", "episodes", "environments", "columns", "routes")
    class ColumnsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    SUBTREE_END_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ADVANTAGES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENTS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FIELD_NUMBER: _ClassVar[int]
    step: int
    bucket: Bucket
    tokens: bytes
    positions: bytes
    subtree_end: bytes
    sources: bytes
    targets: bytes
    logprobs: bytes
    advantages: bytes
    weights: bytes
    episodes: bytes
    environments: bytes
    columns: _containers.ScalarMap[str, bytes]
    routes: bytes
    def __init__(self, step: _Optional[int] = ..., bucket: _Optional[_Union[Bucket, _Mapping]] = ..., tokens: _Optional[bytes] = ..., positions: _Optional[bytes] = ..., subtree_end: _Optional[bytes] = ..., sources: _Optional[bytes] = ..., targets: _Optional[bytes] = ..., logprobs: _Optional[bytes] = ..., advantages: _Optional[bytes] = ..., weights: _Optional[bytes] = ..., episodes: _Optional[bytes] = ..., environments: _Optional[bytes] = ..., columns: _Optional[_Mapping[str, bytes]] = ..., routes: _Optional[bytes] = ...) -> None: ...

class CloseStep(_message.Message):
    __slots__ = ("step", "denominator")
    STEP_FIELD_NUMBER: _ClassVar[int]
    DENOMINATOR_FIELD_NUMBER: _ClassVar[int]
    step: int
    denominator: float
    def __init__(self, step: _Optional[int] = ..., denominator: _Optional[float] = ...) -> None: ...

class Save(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Retain(_message.Message):
    __slots__ = ("step", "checkpoints", "trainers")
    STEP_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    step: int
    checkpoints: _containers.RepeatedCompositeFieldContainer[Checkpoint]
    trainers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, step: _Optional[int] = ..., checkpoints: _Optional[_Iterable[_Union[Checkpoint, _Mapping]]] = ..., trainers: _Optional[_Iterable[str]] = ...) -> None: ...

class Stop(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReportMismatchRequest(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class ReportMismatchResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("state", "reason", "published", "open_step", "joined", "evaluated", "evaluating", "outages", "skipped", "suspects", "lost_trials", "archive_problem", "model")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATE_UNSPECIFIED: _ClassVar[WatchResponse.State]
        STATE_RUNNING: _ClassVar[WatchResponse.State]
        STATE_FINISHED: _ClassVar[WatchResponse.State]
        STATE_FAILED: _ClassVar[WatchResponse.State]
    STATE_UNSPECIFIED: WatchResponse.State
    STATE_RUNNING: WatchResponse.State
    STATE_FINISHED: WatchResponse.State
    STATE_FAILED: WatchResponse.State
    class OutagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    OPEN_STEP_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    EVALUATED_FIELD_NUMBER: _ClassVar[int]
    EVALUATING_FIELD_NUMBER: _ClassVar[int]
    OUTAGES_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    SUSPECTS_FIELD_NUMBER: _ClassVar[int]
    LOST_TRIALS_FIELD_NUMBER: _ClassVar[int]
    ARCHIVE_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    state: WatchResponse.State
    reason: str
    published: int
    open_step: int
    joined: int
    evaluated: int
    evaluating: int
    outages: _containers.ScalarMap[str, float]
    skipped: _containers.RepeatedScalarFieldContainer[str]
    suspects: int
    lost_trials: int
    archive_problem: str
    model: str
    def __init__(self, state: _Optional[_Union[WatchResponse.State, str]] = ..., reason: _Optional[str] = ..., published: _Optional[int] = ..., open_step: _Optional[int] = ..., joined: _Optional[int] = ..., evaluated: _Optional[int] = ..., evaluating: _Optional[int] = ..., outages: _Optional[_Mapping[str, float]] = ..., skipped: _Optional[_Iterable[str]] = ..., suspects: _Optional[int] = ..., lost_trials: _Optional[int] = ..., archive_problem: _Optional[str] = ..., model: _Optional[str] = ...) -> None: ...
