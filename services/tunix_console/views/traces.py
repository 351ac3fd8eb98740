"""Writes the `trace` view as a Perfetto file: a group of tracks for each replica and environment.

Slices on one track must nest, so work that overlaps goes on further tracks of the same name.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import IO, Any

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent
from perfetto.trace_builder.proto_builder import StreamingTraceProtoBuilder


class _Tracks:
    """Writes Perfetto's tracks and slices, and finds a free track for each slice."""

    def __init__(self, file: IO[bytes]) -> None:
        self._builder = StreamingTraceProtoBuilder(file)
        self._ids = itertools.count(1)
        self._parents: dict[str, int] = {}
        # By parent and name: for each track, the time from which it is free.
        self._free: dict[tuple[str, str], dict[int, float]] = {}

    def take(self, parent: str, name: str, start: float, end: float) -> int:
        """A track on which nothing else happens in this time."""
        if parent not in self._parents:
            self._parents[parent] = self._describe(parent, None)
        tracks = self._free.setdefault((parent, name), {})
        free = (track for track, since in tracks.items() if since <= start)
        track = next(free, None) or self._describe(name, self._parents[parent])
        tracks[track] = end
        return track

    def _describe(self, name: str, parent: int | None) -> int:
        packet = self._builder.create_packet()
        packet.track_descriptor.uuid = next(self._ids)
        packet.track_descriptor.name = name
        if parent:
            packet.track_descriptor.parent_uuid = parent
        self._builder.write_packet(packet)
        return int(packet.track_descriptor.uuid)

    def begin(self, track: int, time: float, name: str, notes: Mapping[str, Any]) -> None:
        packet = self._event(track, time, TrackEvent.TYPE_SLICE_BEGIN)
        packet.track_event.name = name
        for key, value in notes.items():
            if value not in (None, ""):
                packet.track_event.debug_annotations.add(name=key, string_value=str(value))
        self._builder.write_packet(packet)

    def end(self, track: int, time: float) -> None:
        self._builder.write_packet(self._event(track, time, TrackEvent.TYPE_SLICE_END))

    def _event(self, track: int, time: float, kind: int) -> Any:
        packet = self._builder.create_packet()
        packet.timestamp = max(round(time * 1e6), 0) * 1000
        packet.trusted_packet_sequence_id = 1
        packet.track_event.type = kind
        packet.track_event.track_uuid = track
        return packet


def write_trace(items: Iterable[Mapping[str, Any]], file: IO[bytes]) -> tuple[int, int]:
    """Returns how many of the services' spans, and how many episodes, it wrote."""
    tracks, spans, episodes = _Tracks(file), 0, 0
    for item in items:
        if "spans" in item:
            episodes += 1
            _write_episode(tracks, item)
        elif item["end"] >= item["start"]:
            spans += 1
            lane = "idle" if item["name"].startswith("idle") else "work"
            replica = f"{item['service']} {item['replica']}"
            track = tracks.take(replica, lane, item["start"], item["end"])
            tracks.begin(track, item["start"], item["name"], {"detail": item["detail"]})
            tracks.end(track, item["end"])
    return spans, episodes


def _write_episode(tracks: _Tracks, episode: Mapping[str, Any]) -> None:
    spans = [span for span in episode["spans"] if span[1] <= span[2]]
    spans.sort(key=lambda span: (span[1], -span[2]))
    if spans and spans[0][1] > episode["started"]:
        spans.insert(0, ("queued", episode["started"], spans[0][1], ""))
    start = spans[0][1] if spans else episode["started"]
    end = max([start, episode["ended"], *(span[2] for span in spans)])
    parent = f"environment {episode['environment']}"
    track = tracks.take(parent, "episodes", start, end)
    name = f"group {episode['group']}, episode {episode['index']}"
    notes = {key: episode[key] for key in ("status", "reward", "step", "evaluation", "turns")}
    tracks.begin(track, start, name, notes)
    open_ends = [end]
    for kind, begins, ends, detail in spans:
        while len(open_ends) > 1 and open_ends[-1] <= begins:
            tracks.end(track, open_ends.pop())
        label = f"{kind}: {detail}" if detail else kind
        if ends <= open_ends[-1]:
            tracks.begin(track, begins, label, {})
            open_ends.append(ends)
        else:
            beside = tracks.take(parent, "parallel calls", begins, ends)
            tracks.begin(beside, begins, label, {"episode": name})
            tracks.end(beside, ends)
    while open_ends:
        tracks.end(track, open_ends.pop())
