"""The `streamconceal image` command."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from streamconceal.cli.common_options import DeviceOption, OverwriteOption
from streamconceal.errors import InputError
from streamconceal.images.limits import MAX_IMAGE_PIXELS
from streamconceal.options import Method, Mode
from streamconceal.runtime.atomic_write import create_atomic_output


def image(
    source: Annotated[Path, typer.Argument(metavar="IN", help="Input image file.")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="Output image file: .png or .tiff.")],
    mask: Annotated[Path | None, typer.Option(help="Loss mask image: white where pixels are lost.")] = None,
    method: Annotated[Method, typer.Option(help="Spatial concealment method.")] = Method.AUTO,
    mode: Annotated[Mode, typer.Option(help="Trade-off between speed and quality.")] = Mode.STANDARD,
    denoise: Annotated[bool, typer.Option("--denoise", help="Also denoise the received pixels.")] = False,
    deadline: Annotated[float | None, typer.Option(help="Time limit for the repair, in seconds.")] = None,
    device: DeviceOption = "auto",
    overwrite: OverwriteOption = False,
) -> None:
    """Conceal the lost pixels of a still image."""
    # OpenCV reads this variable on import, and then rejects a larger image based on its header.
    os.environ["OPENCV_IO_MAX_IMAGE_PIXELS"] = str(MAX_IMAGE_PIXELS)
    from streamconceal.images.api import conceal_with_method_name
    from streamconceal.images.file_repair import repair_image_file

    if mask is None and not denoise:
        raise InputError("at least one of --mask and --denoise is required")
    conceal = partial(conceal_with_method_name, method=method, mode=mode, denoise=denoise, device=device)
    with create_atomic_output(
        target, [source, mask] if mask else [source], overwrite=overwrite
    ) as temporary_path:
        data, method_names = repair_image_file(
            source, mask, target, conceal, deadline, partial(typer.echo, err=True)
        )
        temporary_path.write_bytes(data)
    result = f"repaired by {', '.join(method_names)}" if method_names else "the mask has no lost pixels"
    typer.echo(f"{target}: {result}")
