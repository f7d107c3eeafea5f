"""What the peers share. Each leaves a case for `speed.agreement`, then works until it is killed."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.speed import sizes
from benchmarks.speed.turns import tick

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RESNET18 = "hf-hub:timm/resnet18.a1_in1k"
EAGER, COMPILED, ONNX = "PyTorch", "`torch.compile`", "ONNX Runtime"
HEAT_ROUNDS, HEAT_SECONDS = 2, 0.3
Step = Callable[[], Any]


def serve(units: Callable[..., Iterator[Any]]) -> None:
    *arguments, folder = sys.argv[1:]
    torch.manual_seed(0)
    for _ in units(*arguments, Path(folder)):
        tick(Path(folder, "peer.ticks"))


def fastest(rivals: Mapping[str, Callable[[], Step]], folder: Path) -> Step:
    """The winner of a heat, in which each makes its step and takes it in short turns."""
    steps, failed = {}, []
    for name, make in rivals.items():
        try:
            (step := make())()
            steps[name] = step
        except Exception:
            traceback.print_exc()
            failed.append(name)
    seconds = dict.fromkeys(steps, np.inf)
    for name in [*steps] * HEAT_ROUNDS * (len(steps) > 1):
        started, count = time.perf_counter(), 0
        while (passed := time.perf_counter() - started) < HEAT_SECONDS:
            steps[name]()
            count += 1
        seconds[name] = min(seconds[name], passed / count)
    winner, *others = sorted(steps, key=seconds.__getitem__)
    notes = [f"{name} {seconds[name] / seconds[winner]:.2f}" for name in others]
    notes += [f"{name} failed" for name in failed]
    (folder / "peer.txt").write_text(winner + f" ({'; '.join(notes)})" * bool(notes))
    return steps[winner]


def fed(make: Callable[[], Callable[[Any], Any]], load: Callable[[], Any]) -> Callable[[], Step]:
    """A rival whose step gives what `load` loads to the function that `make` makes."""

    def rival() -> Step:
        function = make()
        return lambda: function(load())

    return rival


def autocast(enabled: bool) -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled)


def predictors(
    model: torch.nn.Module, example: torch.Tensor, name: str, precision: str
) -> dict[str, Callable[[], Callable[[torch.Tensor], list[torch.Tensor]]]]:
    """The ways to run a model that gives a tuple of tensors. ONNX Runtime has no bf16 on a CPU."""

    def in_torch(compiles: bool) -> Callable[[torch.Tensor], list[torch.Tensor]]:
        function = torch.compile(model, options={"freezing": True}) if compiles else model

        def predict(inputs: torch.Tensor) -> list[torch.Tensor]:
            with torch.no_grad(), autocast(precision == "bf16"):
                return [part.float() for part in function(inputs)]

        return predict

    return {
        EAGER: lambda: in_torch(False),
        COMPILED: lambda: in_torch(True),
        ONNX: lambda: exported(model, example, name),
    }


def exported(
    model: torch.nn.Module, example: torch.Tensor, name: str
) -> Callable[[torch.Tensor], list[torch.Tensor]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read as the library starts.
    import onnxruntime

    file = sizes.KEPT / f"{name}-{'x'.join(map(str, example.shape))}.onnx"
    if not file.exists():
        partial = file.with_suffix(".partial")
        torch.onnx.export(model, (example,), partial, input_names=["inputs"], dynamo=False)
        partial.rename(file)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its threads would spin on between calls, while PyTorch's have work to do.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file, options)
    return lambda inputs: [
        torch.from_numpy(part) for part in session.run(None, {"inputs": inputs.numpy()})
    ]


def save_weights(model: torch.nn.Module, folder: Path) -> None:
    state = {key: value.numpy() for key, value in model.state_dict().items() if value.ndim}
    np.savez(folder / "weights.npz", **state)


def opened(path: Path) -> Image.Image:
    return Image.open(path).convert("RGB")


def normalised(pixels: torch.Tensor) -> torch.Tensor:
    """From `[B, H, W, 3]` with values 0-255 to a channels-last batch."""
    return ((pixels / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)


def fix_positions(dinov2: torch.nn.Module, side: int) -> None:
    """transformers would resample the positions' embeddings at each call."""
    embeddings = dinov2.embeddings
    tokens = torch.zeros(1, 1 + (side // 14) ** 2, dinov2.config.hidden_size)
    positions = embeddings.interpolate_pos_encoding(tokens, side, side).detach()
    embeddings.interpolate_pos_encoding = lambda *_: positions
