"""The first- and second-priority indicators of TR 101 290."""

from enum import StrEnum


class Indicator(StrEnum):
    """The values are the names in the standard."""

    SYNC_LOSS = "TS_sync_loss"
    SYNC_BYTE = "Sync_byte_error"
    PAT = "PAT_error"
    CONTINUITY = "Continuity_count_error"
    PMT = "PMT_error"
    PID = "PID_error"
    TRANSPORT = "Transport_error"
    CRC = "CRC_error"
    PCR_REPETITION = "PCR_repetition_error"
    PCR_DISCONTINUITY = "PCR_discontinuity_indicator_error"
    PCR_ACCURACY = "PCR_accuracy_error"
    PTS = "PTS_error"
    CAT = "CAT_error"

    @property
    def priority(self) -> int:
        indicators = list(Indicator)
        return 1 if indicators.index(self) < indicators.index(Indicator.TRANSPORT) else 2
