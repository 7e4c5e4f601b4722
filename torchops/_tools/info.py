"""What a bug report needs."""

import os
import platform
from pathlib import Path

import torch

import torchops

from .._extension import build_record

SETTINGS = ("TORCHOPS_", "PYTORCH_", "TORCH_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")


def main() -> int:
    built = build_record()
    kernels = f"nvcc {built.get('cuda')}, architectures {built.get('architectures')}"
    if built.get("sum_bits"):
        kernels += f", sums in float{built['sum_bits']}"
    facts = {
        "torchops": f"{torchops.__version__} at {Path(torchops.__file__).parent}",
        "built against": f"torch {built.get('torch', 'unknown')}",
        "CUDA kernels": kernels if torchops._C.with_cuda else "none (a CPU-only build)",
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda or 'absent'}",
        "Python": platform.python_version(),
        "system": platform.platform(),
        "CPU": f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
    }
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        facts[f"GPU {index}"] = (
            f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors, "
            f"{gpu.total_memory / 2**30:.0f} GiB"
        )
    driver = Path("/proc/driver/nvidia/version")
    if driver.exists():
        facts["driver"] = " ".join(driver.read_text().partition("\n")[0].split())
    facts |= {name: value for name, value in os.environ.items() if name.startswith(SETTINGS)}
    for name, value in facts.items():
        print(f"{name + ':':15} {value}")
    return 0
