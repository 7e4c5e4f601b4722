"""Four unmodified vision models, trained from random weights under `patch(deterministic=True)`.

`repeat` trains each in several processes and counts the outcomes. `time` prints the time of a step
beside that of stock PyTorch. Needs torchvision, and transformers for the detector.
"""

import argparse
import contextlib
import functools
import math
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn
from training import Trainer

import torchops

CLASSES = 21
BOXES = [[0.1, 0.2, 0.5, 0.6], [0.4, 0.3, 0.9, 0.8], [0.2, 0.6, 0.4, 0.9]]  # corners, of 1


def deeplab(batch, size, device):
    from torchvision.models.segmentation import deeplabv3_resnet50

    model = deeplabv3_resnet50(weights_backbone=None, num_classes=CLASSES).to(device)
    images = torch.rand(batch, 3, size, size, device=device)
    labels = torch.randint(CLASSES, (batch, size, size), device=device)
    return model, lambda model: F.cross_entropy(model(images)["out"], labels)


def mask_rcnn(batch, size, device):
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    model = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=CLASSES, min_size=size)
    images = list(torch.rand(batch, 3, size, size, device=device))
    target = {
        "boxes": torch.tensor(BOXES, device=device) * size,
        "labels": torch.arange(1, len(BOXES) + 1, device=device),
        "masks": (torch.rand(len(BOXES), size, size, device=device) < 0.5).byte(),
    }
    return model.to(device), lambda model: sum(model(images, [target] * batch).values())


class RegistrationUNet(nn.Module):
    """Predicts the displacements that warp one volume onto another, as VoxelMorph does."""

    def __init__(self, widths=(16, 32, 32, 32)):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(nn.Conv3d(inputs, outputs, 3, padding=1), nn.LeakyReLU(0.2))

        self.down = nn.ModuleList(map(block, (2, *widths), widths))
        self.up = nn.ModuleList(block(widths[-1] + skip, widths[-1]) for skip in widths[-2::-1])
        self.flow = nn.Conv3d(widths[-1], 3, 3, padding=1)

    def forward(self, moving, fixed):
        skips = [self.down[0](torch.cat([moving, fixed], 1))]
        for block in self.down[1:]:
            skips.append(block(F.max_pool3d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = F.interpolate(x, scale_factor=2, mode="trilinear")
            x = block(torch.cat([x, skips.pop()], 1))
        flow = 0.1 * self.flow(x)
        identity = torch.eye(3, 4, device=x.device).expand(len(x), 3, 4)
        grid = F.affine_grid(identity, moving.shape, align_corners=False)
        # Composing the field with itself gives grid_sample a gradient for its input too.
        flow = flow + F.grid_sample(flow, grid + flow.movedim(1, -1), align_corners=False)
        return F.grid_sample(moving, grid + flow.movedim(1, -1), align_corners=False)


def unet(batch, size, device):
    coarse = torch.rand(2, max(batch // 2, 1), 8, 8, 8, device=device)
    moving, fixed = F.interpolate(coarse, size // 32 * 8, mode="trilinear").unsqueeze(2)
    return RegistrationUNet().to(device), lambda model: F.mse_loss(model(moving, fixed), fixed)


def deformable_detr(batch, size, device):
    from transformers import DeformableDetrConfig, DeformableDetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    config = DeformableDetrConfig(backbone_config=backbone, num_labels=CLASSES)
    model = DeformableDetrForObjectDetection(config).to(device).train()
    images = torch.rand(batch, 3, size, size, device=device)
    low, high = torch.tensor(BOXES, device=device).chunk(2, 1)
    target = {
        "boxes": torch.cat([(low + high) / 2, high - low], 1),
        "class_labels": torch.arange(len(BOXES), device=device),
    }
    return model, lambda model: model(images, labels=[target] * batch).loss


MODELS = {"deeplab": deeplab, "mask-rcnn": mask_rcnn, "unet": unet, "detr": deformable_detr}


@contextlib.contextmanager
def deterministic_cudnn():
    torch.backends.cudnn.deterministic = True
    yield
    torch.backends.cudnn.deterministic = False


MODES = {
    "stock": contextlib.nullcontext,
    "stock with deterministic cuDNN": deterministic_cudnn,
    "patched": torchops.patch,
    "patched, deterministic": functools.partial(torchops.patch, deterministic=True),
}


def trainer_for(name, options):
    trainer = Trainer(functools.partial(MODELS[name], options.batch, options.size), options.device)
    trainer.optimizer.param_groups[0]["lr"] = 1e-4
    return trainer


def train(name, options):
    with torchops.patch(deterministic=True):
        trainer = trainer_for(name, options)
        losses = [trainer.step().item() for _ in range(options.steps)]
    return trainer.digest(), losses


def repeats(names, options):
    """Whether every model ends with finite losses, and in the same weights in every process."""
    spawn = multiprocessing.get_context("spawn")
    all_repeat = True
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(options.runs)]
        for name in names:
            runs = [run.result() for run in [pool.submit(train, name, options) for pool in pools]]
            outcomes, losses = len({digest for digest, _ in runs}), runs[0][1]
            print(
                f"{name:10} loss {losses[0]:.4f} -> {losses[-1]:.4f}, "
                f"{outcomes} different result(s) in {len(runs)} processes"
            )
            all_repeat &= outcomes == 1 and all(map(math.isfinite, losses))
    return all_repeat


def step_millis(trainer):
    start = time.perf_counter()
    trainer.step().item()  # which waits for the optimizer too
    return (time.perf_counter() - start) * 1e3


def print_times(name, options):
    """The modes take turns, since a detector's work changes as it learns."""
    trainer = trainer_for(name, options)
    times = {label: [] for label in MODES}
    for _ in range(2):
        for label, mode in MODES.items():
            with mode():
                trainer.step().item()
                times[label] += [step_millis(trainer) for _ in range(max(options.steps // 2, 1))]
    stock = statistics.median(times["stock"])
    for label, millis in times.items():
        median = statistics.median(millis)
        print(f"{name:10} {label:31} {median:7.1f} ms {median / stock:5.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["repeat", "time"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--size", type=int, default=512, help="a volume's side is a quarter of it")
    options = parser.parse_args()
    if options.task == "time":
        for name in options.model or MODELS:
            print_times(name, options)
    elif not repeats(options.model or MODELS, options):
        raise SystemExit("some patched runs differ, or their losses are not finite")
