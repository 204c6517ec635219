"""The interface between playout and an output. Timestamps are 90 kHz ticks on the output timeline."""

from streamconceal.decode.frame import Frame
from streamconceal.sidecar.side_data import SideData
from streamconceal.transport.ts.payload_unit import PayloadUnit
from streamconceal.transport.ts.psi import Programme


class Output:
    """Base class of outputs. Subclasses must implement `write`; the other methods are optional."""

    is_paced = False
    """True if the output runs in real time, and therefore cannot use a late frame."""

    def set_programme(self, programme: Programme, audio_lag: int) -> None:
        """Set the programme before each frame. Audio may arrive up to `audio_lag` ticks after its video."""

    def write_payload_unit(self, unit: PayloadUnit) -> None:
        pass

    def write(self, frame: Frame, side_data: SideData) -> None:
        raise NotImplementedError

    def advance(self, pts: int) -> None:
        """Advance the output timeline to `pts`, whether or not a frame was written."""

    def finish(self) -> None:
        pass

    def close(self) -> None:
        """Release resources. This is the last call, also after an error."""
