from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SubscribeRequest(_message.Message):
    __slots__ = ("version", "address", "ask", "joining", "source_failed", "takes_pieces", "downloading", "serving", "swap_seconds")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ASK_FIELD_NUMBER: _ClassVar[int]
    JOINING_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FAILED_FIELD_NUMBER: _ClassVar[int]
    TAKES_PIECES_FIELD_NUMBER: _ClassVar[int]
    DOWNLOADING_FIELD_NUMBER: _ClassVar[int]
    SERVING_FIELD_NUMBER: _ClassVar[int]
    SWAP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    version: int
    address: str
    ask: bool
    joining: bool
    source_failed: bool
    takes_pieces: bool
    downloading: bool
    serving: int
    swap_seconds: float
    def __init__(self, version: _Optional[int] = ..., address: _Optional[str] = ..., ask: _Optional[bool] = ..., joining: _Optional[bool] = ..., source_failed: _Optional[bool] = ..., takes_pieces: _Optional[bool] = ..., downloading: _Optional[bool] = ..., serving: _Optional[int] = ..., swap_seconds: _Optional[float] = ...) -> None: ...

class SubscribeResponse(_message.Message):
    __slots__ = ("version", "checksum", "peer", "keep", "probe", "manifest", "peer_seconds", "turn_seconds")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    PEER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TURN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    version: int
    checksum: int
    peer: str
    keep: bool
    probe: Probe
    manifest: PieceManifest
    peer_seconds: float
    turn_seconds: float
    def __init__(self, version: _Optional[int] = ..., checksum: _Optional[int] = ..., peer: _Optional[str] = ..., keep: _Optional[bool] = ..., probe: _Optional[_Union[Probe, _Mapping]] = ..., manifest: _Optional[_Union[PieceManifest, _Mapping]] = ..., peer_seconds: _Optional[float] = ..., turn_seconds: _Optional[float] = ...) -> None: ...

class PieceManifest(_message.Message):
    __slots__ = ("dtype", "owners", "pieces")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    OWNERS_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    owners: _containers.RepeatedScalarFieldContainer[str]
    pieces: _containers.RepeatedCompositeFieldContainer[Piece]
    def __init__(self, dtype: _Optional[str] = ..., owners: _Optional[_Iterable[str]] = ..., pieces: _Optional[_Iterable[_Union[Piece, _Mapping]]] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("tensor", "start", "shape", "checksum", "owner")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    tensor: str
    start: _containers.RepeatedScalarFieldContainer[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    checksum: int
    owner: int
    def __init__(self, tensor: _Optional[str] = ..., start: _Optional[_Iterable[int]] = ..., shape: _Optional[_Iterable[int]] = ..., checksum: _Optional[int] = ..., owner: _Optional[int] = ...) -> None: ...

class FetchPiecesRequest(_message.Message):
    __slots__ = ("version", "pieces")
    class Wanted(_message.Message):
        __slots__ = ("checksum", "base")
        CHECKSUM_FIELD_NUMBER: _ClassVar[int]
        BASE_FIELD_NUMBER: _ClassVar[int]
        checksum: int
        base: int
        def __init__(self, checksum: _Optional[int] = ..., base: _Optional[int] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    version: int
    pieces: _containers.RepeatedCompositeFieldContainer[FetchPiecesRequest.Wanted]
    def __init__(self, version: _Optional[int] = ..., pieces: _Optional[_Iterable[_Union[FetchPiecesRequest.Wanted, _Mapping]]] = ...) -> None: ...

class FetchPiecesResponse(_message.Message):
    __slots__ = ("differences", "chunk")
    class Differences(_message.Message):
        __slots__ = ("steps",)
        STEPS_FIELD_NUMBER: _ClassVar[int]
        steps: _containers.RepeatedCompositeFieldContainer[Difference]
        def __init__(self, steps: _Optional[_Iterable[_Union[Difference, _Mapping]]] = ...) -> None: ...
    DIFFERENCES_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    differences: FetchPiecesResponse.Differences
    chunk: bytes
    def __init__(self, differences: _Optional[_Union[FetchPiecesResponse.Differences, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class Difference(_message.Message):
    __slots__ = ("base", "patches")
    BASE_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    base: int
    patches: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, base: _Optional[int] = ..., patches: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Probe(_message.Message):
    __slots__ = ("tokens", "lengths", "logits", "precision")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    tokens: bytes
    lengths: _containers.RepeatedScalarFieldContainer[int]
    logits: bytes
    precision: str
    def __init__(self, tokens: _Optional[bytes] = ..., lengths: _Optional[_Iterable[int]] = ..., logits: _Optional[bytes] = ..., precision: _Optional[str] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("checksum", "base")
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    checksum: int
    base: int
    def __init__(self, checksum: _Optional[int] = ..., base: _Optional[int] = ...) -> None: ...

class FetchResponse(_message.Message):
    __slots__ = ("manifest", "chunk")
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    manifest: Manifest
    chunk: bytes
    def __init__(self, manifest: _Optional[_Union[Manifest, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("tensors", "bases")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    BASES_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    bases: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., bases: _Optional[_Iterable[int]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "dtype", "shape", "checksum")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    checksum: int
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., checksum: _Optional[int] = ...) -> None: ...
