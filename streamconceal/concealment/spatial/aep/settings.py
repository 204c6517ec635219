"""AE-P parameters: those of the paper, those of each mode, and the ablation switches."""

from dataclasses import dataclass

from streamconceal.options import Mode


@dataclass(frozen=True)
class AepSettings:
    correction: bool = True
    """Whether to correct each prediction by the network's errors on similar samples."""
    ordered_scan: bool = True
    """Whether to scan by joint credibility. If False, each round fills the entire fill front."""
    pretrained: bool = True
    """Whether to start from the pretrained weights, which need brightness and contrast normalization."""
    training_steps: int = 0
    """Batches per training stage on the input picture."""
    guide_weight: float = 0.65
    """The blend weight of the guide, which is an initial estimate of the entire lost region."""
    sample_count: int = 1 << 15
    candidate_count: int = 448
    """The number of samples that the search reads for each support area."""
    spacing: int = 3
    """Pixels more than this distance apart can be filled in the same round."""
    max_distance: int = 16
    """Pixels more than this distance from a received pixel keep the guide value."""


PAPER_SETTINGS = AepSettings(
    pretrained=False,
    training_steps=4000,
    guide_weight=0,
    sample_count=1 << 17,
    candidate_count=2048,
    spacing=7,
    max_distance=64,
)

SETTINGS_BY_MODE = {
    Mode.LIVE: AepSettings(sample_count=1 << 11, candidate_count=128, spacing=1, max_distance=2),
    Mode.STANDARD: AepSettings(),
    Mode.OFFLINE: AepSettings(training_steps=500, sample_count=1 << 17, candidate_count=1024, spacing=7),
}
