"""Train the motion network for a fixed time, on synthetic and recorded examples."""

import argparse
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from capturable_muon import CapturableMuon
from recorded_motion_examples import RecordedExamples
from safetensors.torch import load_file
from synthetic_motion_examples import SyntheticExamples, read_clip
from torch import Tensor
from torch.nn import functional

from streamconceal.concealment import weights
from streamconceal.concealment.devices import find_device
from streamconceal.concealment.temporal.neural.network import STAGE_LAYOUTS, MotionNetwork, NetworkInput
from streamconceal.concealment.temporal.neural.operators import warp_images
from streamconceal.concealment.temporal.neural.rendering import render_working_picture

_MIN_ERROR = 2e-5
_FLOW_LOSS_WEIGHT = 0.08
_LOG_SECONDS = 30


def compute_loss(network: MotionNetwork, batch: NetworkInput) -> tuple[Tensor, Tensor]:
    """Return the loss, and the mean gain in dB over copying the nearest reference."""
    output, lost = network(batch), 1 - batch.valid

    def compute_mse(image: Tensor) -> Tensor:
        error = (image - batch.target).square()
        weighted = (error[:, :1] + 0.5 * error[:, 1:].sum(1, keepdim=True)) * lost
        return weighted.sum((1, 2, 3)) / lost.sum((1, 2, 3)).clamp(min=1) + _MIN_ERROR

    mse = compute_mse(render_working_picture(batch, output).result)
    loss = mse.sqrt().mean()
    # Each stage's flows must also align the references, or the early stages would learn slowly.
    lumas = torch.cat([batch.target[:, :1], batch.references[:, :, 0]], 1)
    for flows, layout in zip(output.stage_flows, STAGE_LAYOUTS, strict=True):
        level = functional.avg_pool2d(lumas, max(2, layout.factor // 2))
        error = warp_images(level[:, 1:, None], flows, lumas.shape[-2:])[:, :, 0] - level[:, :1]
        loss = loss + _FLOW_LOSS_WEIGHT * ((error.square() + 1e-5).sqrt().mean((2, 3)) * batch.present).mean()
    return loss, 10 * (compute_mse(batch.references[:, 0]) / mse).log10().mean().detach()


class MotionTrainer:
    """Trains on one batch of each source per step. All state stays on the device."""

    def __init__(self, network: MotionNetwork, sources: Sequence[Callable[[], NetworkInput]]) -> None:
        self._network, self._sources = network, sources
        device = network.blend.weight.device
        self.learning_rate = torch.zeros((), device=device)
        self.gain_sums = torch.zeros(len(sources), device=device)
        parameters = dict(network.named_parameters())
        kernels = [
            parameters.pop(name) for name in list(parameters) if ".convolutions." in name and "weight" in name
        ]
        self._muon = CapturableMuon(list(kernels), self.learning_rate)
        self._adam = torch.optim.AdamW(
            parameters.values(),
            self.learning_rate,
            (0.9, 0.98),
            1e-10,
            fused=True,
            capturable=device.type == "cuda",
        )

    def run_step(self) -> None:
        self._network.zero_grad()
        for index, generate_batch in enumerate(self._sources):
            with torch.no_grad():
                batch = generate_batch()
            loss, gain_db = compute_loss(self._network, batch)
            loss.backward()
            self.gain_sums[index] += gain_db
        for parameter in self._network.parameters():
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0, 0, 0)
        torch.nn.utils.clip_grad_norm_(self._network.parameters(), 0.05)
        self._muon.step()
        self._adam.step()

    def capture_step(self) -> Callable[[], None]:
        """Return `run_step` as a CUDA graph, since launching its kernels takes longer than running them."""
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                self.run_step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.run_step()
        return graph.replay


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", nargs="*", type=Path, default=[], help="videos for synthetic examples")
    parser.add_argument("--examples", type=Path, help="output directory of record_motion_examples.py")
    parser.add_argument("--out", type=Path, required=True, help="the safetensors file to write")
    parser.add_argument("--resume", type=Path, help="safetensors file with the initial weights")
    parser.add_argument("--seconds", type=float, default=900, help="training time")
    parser.add_argument("--learning-rate", type=float, default=1.5e-3)
    parser.add_argument("--batch-size", type=int, default=32, help="synthetic examples per step")
    parser.add_argument("--recorded-batch-size", type=int, default=8, help="recorded examples of each kind")
    parser.add_argument("--max-frame-count", type=int, default=700, help="frames read from each clip")
    parser.add_argument("--crop-size", type=int, nargs=2, default=(256, 352), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--seed", type=int, default=0, help="random seed")
    parser.add_argument("--device", type=find_device, default="auto")
    return parser.parse_args()


def _create_sources(args: argparse.Namespace) -> list[Callable[[], NetworkInput]]:
    sources = []
    if args.clips:
        with ThreadPoolExecutor() as pool:
            clips = list(pool.map(partial(read_clip, args.max_frame_count), args.clips))
        sources.append(
            SyntheticExamples(clips, args.batch_size, tuple(args.crop_size), args.device).generate_batch
        )
    if args.examples:
        for uses_lookahead in (False, True):
            examples = RecordedExamples(
                args.examples, args.recorded_batch_size, args.device, uses_lookahead=uses_lookahead
            )
            sources.append(examples.generate_batch)
    return sources


def main() -> None:
    args = _parse_arguments()
    torch.manual_seed(args.seed)
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    network = MotionNetwork().to(args.device)
    if args.resume:
        network.load_state_dict(load_file(args.resume))
    trainer = MotionTrainer(network, _create_sources(args))
    run_step = trainer.capture_step() if args.device.type == "cuda" else trainer.run_step
    start_time = log_time = time.monotonic()
    step_count = logged_step_count = 0
    while (progress := (time.monotonic() - start_time) / args.seconds) < 1:
        trainer.learning_rate.fill_(
            args.learning_rate * min(0.01 + 30 * progress, 1, 1.4 * (1.01 - progress))
        )
        run_step()
        step_count += 1
        # Reading a result waits for the device, so that the schedule follows its real progress.
        gain_sums = trainer.gain_sums.cpu().numpy()
        if time.monotonic() - log_time > _LOG_SECONDS:
            gains = (gain_sums / (step_count - logged_step_count)).round(2)
            print(f"step {step_count} at {progress:.0%}: gain in dB per source {gains}", flush=True)
            trainer.gain_sums.zero_()
            weights.save_weights(network, args.out)
            log_time, logged_step_count = time.monotonic(), step_count
    weights.save_weights(network, args.out)


if __name__ == "__main__":
    main()
