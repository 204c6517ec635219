"""An input opened for random access, with its video tracks and, for a transport stream, its index."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from streamconceal.audio.container_scan import scan_container_audio
from streamconceal.audio.gaps import AudioScan
from streamconceal.audio.ts_scan import scan_ts_audio
from streamconceal.decode.crash_guard import CrashGuard
from streamconceal.decode.declared_blocks import DeclaredBlocks
from streamconceal.errors import InputError
from streamconceal.files.audio_reports import add_audio_losses
from streamconceal.files.damage_scan import TrackScanResult, scan_track
from streamconceal.report.joining import append_report
from streamconceal.report.model import Report
from streamconceal.report.summary import CODEC_NAMES
from streamconceal.runtime.progress import ProgressCallback, Stage
from streamconceal.settings import Settings
from streamconceal.transport.container_tracks import ContainerTrack
from streamconceal.transport.container_view import ContainerView
from streamconceal.transport.inputs import ProbedInput
from streamconceal.transport.model import Loss, LossCause
from streamconceal.transport.random_access import PacketRemapping
from streamconceal.transport.tracks import RawTrack, Track, TsTrack
from streamconceal.transport.ts.index import TsIndex
from streamconceal.transport.ts.tr101290 import count_first_priority_errors
from streamconceal.transport.video_tracks import list_videos

_QUICK_SCAN_NOTE = (
    "Quick scan: pictures and audio away from a detected loss were not decoded, and may be corrupt."
)


class InputSnapshot(NamedTuple):
    """The state of an IndexedInput, from which another process can reopen it without indexing it again."""

    remappings: dict[int, PacketRemapping]
    """The remappings that restore packet order. `ts_index` is valid only when they are applied."""
    view: ContainerView | None
    ts_index: TsIndex | None
    failures: list[str]
    audio_scans: list[AudioScan[Any]]


class IndexedInput:
    def __init__(
        self,
        source: ProbedInput,
        programme: int | None,
        progress: ProgressCallback,
        snapshot: InputSnapshot | None = None,
    ) -> None:
        """List the main video's tracks first. If `programme` is None, the other programmes follow."""
        recording, reader = source.recording, source.reader
        if snapshot:
            recording.remappings, recording.view = snapshot.remappings, snapshot.view
        self.recording, self.index = recording, None
        self._is_program_stream = source.is_program_stream
        self.tracks: list[Track]
        self.ts_videos: list[list[TsTrack]] = []
        self._failures = snapshot.failures if snapshot else []
        self.audio_scans = snapshot.audio_scans if snapshot else []
        if isinstance(reader, ContainerTrack):
            self.tracks = [reader, *source.other_tracks]
        elif reader.stride is None:
            self.tracks = [RawTrack(recording, source.codec)]
        else:
            saved_index = snapshot.ts_index if snapshot else None
            index = self.index = saved_index or TsIndex(
                recording,
                reader.stride,
                lambda completed: progress(Stage.SCANNING, completed, recording.size),
            )
            recording.declared_losses = replace(recording.declared_losses, replays=index.replays)
            recording.add_patches(index.patches)
            self.ts_videos = list_videos(recording, index, reader.selection, programme)
            self.tracks = [track for video in self.ts_videos for track in video]

    @property
    def videos(self) -> Sequence[Sequence[Track]]:
        """The consecutive tracks of each video. A change of its codec or its PID starts a new track."""
        return self.ts_videos or [[track] for track in self.tracks]

    def create_snapshot(self) -> InputSnapshot:
        return InputSnapshot(
            self.recording.remappings,
            self.recording.view,
            self.index,
            self._failures,
            self.audio_scans,
        )

    @property
    def is_damaged(self) -> bool:
        """Whether the transport or container layer or the audio is damaged, regardless of the pictures."""
        return any(scan.is_damaged for scan in self.audio_scans) or bool(self._list_losses())

    def _list_losses(self) -> list[Loss]:
        if self.index:
            return self.index.losses
        losses = self.recording.view.losses if self.recording.view else []
        if not losses and any(
            isinstance(track, ContainerTrack) and track.has_corrupt_header for track in self.tracks
        ):
            losses = [Loss(LossCause.CONTAINER_STRUCTURE, 0)]
        return sorted([*losses, *self.recording.declared_losses.ranges], key=lambda loss: loss.offset)

    def scan_audio(self, settings: Settings, progress: ProgressCallback, *, conceal: bool = True) -> None:
        """Find the gaps of each audio track and, if `conceal`, build their replacement frames."""

        def report_progress(completed: int) -> None:
            progress(Stage.EXAMINING, completed, self.recording.size)

        if self.index:
            self.audio_scans += scan_ts_audio(
                self.recording, self.index, report_progress, quick=settings.quick, conceal=conceal
            )
        elif isinstance(main_track := self.tracks[0], ContainerTrack) and (
            self.is_damaged or not settings.quick
        ):
            self.audio_scans += scan_container_audio(
                self.recording, main_track.demuxer, report_progress, conceal=conceal
            )

    def scan_tracks(
        self,
        settings: Settings,
        guard: CrashGuard,
        progress: ProgressCallback,
        skipped_tracks: Collection[Track] = (),
    ) -> list[TrackScanResult]:
        scan_results = []
        readable_tracks = set(self.videos[0])
        for track in (track for track in self.tracks if track not in skipped_tracks):
            try:
                scan_result = scan_track(
                    track,
                    guard,
                    lambda completed: progress(Stage.EXAMINING, completed, self.recording.size),
                    quick=settings.quick,
                    thorough=settings.thorough,
                    use_declared_blocks=track is self.tracks[0],
                )
            except InputError as error:
                readable_tracks.discard(track)
                # The loss map's macroblocks refer to the first track, so its errors may concern the map.
                has_declared_blocks = bool(DeclaredBlocks(self.recording.declared_losses))
                if not readable_tracks or (has_declared_blocks and track is self.tracks[0]):
                    raise
                self._failures.append(f"{self._describe_track(track)} was not examined: {error}.")
            else:
                scan_results.append(scan_result)
        if settings.quick and scan_results:
            self._failures.append(_QUICK_SCAN_NOTE)
        return scan_results

    def _describe_track(self, track: Track) -> str:
        if isinstance(track, ContainerTrack):
            return f"Video stream {track.pid}"
        if [track] in self.videos:
            return f"Programme {track.programme}"
        return f"The {CODEC_NAMES[track.codec]} part of PID {track.pid}"

    def combine_reports(self, reports: Mapping[Track, Report], *, is_repaired: bool = False) -> Report:
        """Join the reports of each video's tracks, and add the other videos to the main video's report."""
        video_reports: list[Report] = []
        for video in self.videos:
            track_reports = [reports[track] for track in video if track in reports]
            for later_report in track_reports[1:]:
                append_report(track_reports[0], later_report)
            video_reports += track_reports[:1]
        report, *report.others = video_reports
        report.transport_losses = self._list_losses()
        report.recovered_packets = self.recording.declared_losses.recovered_packets
        if view := self.recording.view:
            for track_report in video_reports:
                track_report.map_offsets(view.to_file_offset)
        if self.index and not self._is_program_stream:
            report.tr101290 = count_first_priority_errors(self.index, self.recording.size)
        add_audio_losses(report, self.audio_scans, is_repaired=is_repaired)
        for text in (*self._failures, *(note for other in report.others for note in other.notes)):
            report.add_note(text)
        return report
