from tunix_common.protos import broker_pb2 as _broker_pb2
from tunix_common.protos import weights_pb2 as _weights_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FollowRequest(_message.Message):
    __slots__ = ("host", "draining", "pieces", "rows", "address")
    HOST_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    host: int
    draining: Nothing
    pieces: Pieces
    rows: _containers.RepeatedScalarFieldContainer[int]
    address: str
    def __init__(self, host: _Optional[int] = ..., draining: _Optional[_Union[Nothing, _Mapping]] = ..., pieces: _Optional[_Union[Pieces, _Mapping]] = ..., rows: _Optional[_Iterable[int]] = ..., address: _Optional[str] = ...) -> None: ...

class Pieces(_message.Message):
    __slots__ = ("pieces",)
    PIECES_FIELD_NUMBER: _ClassVar[int]
    pieces: _containers.RepeatedCompositeFieldContainer[_weights_pb2.Piece]
    def __init__(self, pieces: _Optional[_Iterable[_Union[_weights_pb2.Piece, _Mapping]]] = ...) -> None: ...

class Keep(_message.Message):
    __slots__ = ("versions",)
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    versions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, versions: _Optional[_Iterable[int]] = ...) -> None: ...

class FollowResponse(_message.Message):
    __slots__ = ("trainer", "start", "restore", "load_frozen", "accumulate", "apply", "drop_partial_step", "snapshot", "probe", "save", "stop", "accumulate_share", "keep")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    LOAD_FROZEN_FIELD_NUMBER: _ClassVar[int]
    ACCUMULATE_FIELD_NUMBER: _ClassVar[int]
    APPLY_FIELD_NUMBER: _ClassVar[int]
    DROP_PARTIAL_STEP_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    ACCUMULATE_SHARE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    start: Nothing
    restore: _broker_pb2.Checkpoint
    load_frozen: Nothing
    accumulate: _broker_pb2.MicroBatch
    apply: float
    drop_partial_step: Nothing
    snapshot: Nothing
    probe: bytes
    save: int
    stop: Nothing
    accumulate_share: HostShare
    keep: Keep
    def __init__(self, trainer: _Optional[str] = ..., start: _Optional[_Union[Nothing, _Mapping]] = ..., restore: _Optional[_Union[_broker_pb2.Checkpoint, _Mapping]] = ..., load_frozen: _Optional[_Union[Nothing, _Mapping]] = ..., accumulate: _Optional[_Union[_broker_pb2.MicroBatch, _Mapping]] = ..., apply: _Optional[float] = ..., drop_partial_step: _Optional[_Union[Nothing, _Mapping]] = ..., snapshot: _Optional[_Union[Nothing, _Mapping]] = ..., probe: _Optional[bytes] = ..., save: _Optional[int] = ..., stop: _Optional[_Union[Nothing, _Mapping]] = ..., accumulate_share: _Optional[_Union[HostShare, _Mapping]] = ..., keep: _Optional[_Union[Keep, _Mapping]] = ...) -> None: ...

class HostShare(_message.Message):
    __slots__ = ("rows", "source_count")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_COUNT_FIELD_NUMBER: _ClassVar[int]
    rows: _broker_pb2.MicroBatch
    source_count: int
    def __init__(self, rows: _Optional[_Union[_broker_pb2.MicroBatch, _Mapping]] = ..., source_count: _Optional[int] = ...) -> None: ...

class Nothing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
