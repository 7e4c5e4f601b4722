import pytest
from ranks import Processes, Ranks

CUDA_GROUPS = [("gloo", 2, "cuda"), ("nccl", 1, "cuda")]
GROUPS = [
    *[pytest.param(("gloo", size, "cpu"), id=f"gloo-{size}") for size in (1, 2, 3, 4)],
    *[pytest.param(g, id=f"{g[0]}-{g[1]}-cuda", marks=pytest.mark.cuda) for g in CUDA_GROUPS],
]


@pytest.fixture(scope="session")
def processes(tmp_path_factory):
    started = Processes(tmp_path_factory.mktemp("ranks") / "store")
    yield started
    started.close()


@pytest.fixture(params=GROUPS)
def ranks(request, processes):
    return Ranks(processes, *request.param)
