"""Plans the decoding passes over a stream, and connects one repair loop per pass."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from streamconceal.bitstream.model import HeaderT, Syntax
from streamconceal.concealment.job import Concealer
from streamconceal.concealment.result_cache import CachingConcealer
from streamconceal.decode.decoded_frame import DecodedFrame
from streamconceal.decode.lookahead.decoder import DecodePass, DecoderInput
from streamconceal.decode.lookahead.hypothesis_search import HypothesisSearch
from streamconceal.decode.repair_loop import PassConfig, RepairLoop


@dataclass(frozen=True)
class LookaheadConfig:
    """The lookahead parameters of a mode."""

    concealer: Concealer
    """The concealer of the lookahead passes."""
    pass_count: int = 1
    has_time_budget: Callable[[], bool] = lambda: True


def plan_passes(
    syntax: Syntax[HeaderT], concealer: Concealer, lookahead_config: LookaheadConfig | None
) -> list[PassConfig]:
    """Return the lookahead passes and then the output pass. Each pass analyzes the one before it."""
    if lookahead_config is None:
        return [PassConfig(concealer, is_output_pass=True, releases_frames_early=True)]
    lookahead_count = lookahead_config.pass_count + syntax.extra_lookahead_pass_count
    return [
        PassConfig(
            concealer if index == lookahead_count else lookahead_config.concealer,
            is_output_pass=index == lookahead_count,
            use_fine_motion=index > 1,
            has_time_budget=lookahead_config.has_time_budget,
        )
        for index in range(lookahead_count + 1)
    ]


def connect_passes(syntax: Syntax[HeaderT], pass_configs: Sequence[PassConfig]) -> RepairLoop[HeaderT]:
    """Return the loop of the last pass. Each pass starts and restarts the previous one on demand."""
    run_previous_pass: DecodePass | None = None
    for config in pass_configs[:-1]:
        run_previous_pass = partial(_run_pass, syntax, config, run_previous_pass)
    return RepairLoop(syntax, pass_configs[-1], run_previous_pass)


def select_motion_hypotheses(
    syntax: Syntax[HeaderT], lookahead_config: LookaheadConfig | None, decoder_inputs: Iterable[DecoderInput]
) -> Iterable[DecoderInput]:
    """Return `decoder_inputs` with the `motion_hypothesis` that all passes use for each damaged frame."""
    if lookahead_config is None or not syntax.has_replacement_slices:
        return decoder_inputs
    run_trial_pass = partial(
        _run_pass,
        syntax,
        PassConfig(CachingConcealer(lookahead_config.concealer), is_output_pass=False),
        None,
    )
    return HypothesisSearch(decoder_inputs, run_trial_pass, lookahead_config.has_time_budget).iter_inputs()


def _run_pass(
    syntax: Syntax[HeaderT],
    config: PassConfig,
    run_previous_pass: DecodePass | None,
    decoder_inputs: Iterable[DecoderInput],
) -> Generator[DecodedFrame, None, None]:
    return RepairLoop(syntax, config, run_previous_pass).run(decoder_inputs)
