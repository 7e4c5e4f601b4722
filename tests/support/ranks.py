"""A few processes, started once, that run functions as the ranks of a process group."""

import datetime
import multiprocessing
import os
import pickle
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

PROCESSES = 4
TIMEOUT_SECONDS = 60
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def moved(values, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device), values)


def serve(rank, store, connection):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, PROCESSES, rank)
    # The last ranks, so that a rank in a group differs from the rank in the world.
    groups = {
        ("gloo", size): dist.new_group(range(PROCESSES - size, PROCESSES), timeout)
        for size in range(1, PROCESSES)
    }
    groups["gloo", PROCESSES] = None
    if torch.cuda.is_available():
        groups["nccl", 1] = dist.new_group([PROCESSES - 1], timeout, "nccl")
    while message := connection.recv_bytes():
        function, backend, size, device, arguments = pickle.loads(message)
        try:
            result = moved(function(*moved(arguments, device), group=groups[backend, size]), "cpu")
        except Exception as error:
            result = error
        connection.send_bytes(pickle.dumps(result))
    dist.destroy_process_group()


class Processes:
    def __init__(self, store):
        # They then share one import of PyTorch, and of the compiler, which DDP imports.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp"])
        self.connections, self.processes = [], []
        for rank in range(PROCESSES):
            ours, theirs = context.Pipe()
            self.connections.append(ours)
            self.processes.append(context.Process(target=serve, args=(rank, store, theirs)))
            self.processes[-1].start()
            theirs.close()

    def close(self):
        for connection, process in zip(self.connections, self.processes, strict=True):
            if process.is_alive():
                connection.send_bytes(b"")
        for process in self.processes:
            process.join(5)
            process.kill()


class Ranks(NamedTuple):
    processes: Processes
    backend: str
    size: int
    device: str

    def outcomes(self, function, arguments):
        """Each rank's function(*its arguments, group=group), or the exception that it raised."""
        connections = self.processes.connections[-self.size :]
        for connection, own in zip(connections, arguments, strict=True):
            connection.send_bytes(pickle.dumps((function, *self[1:], own)))
        assert all(connection.poll(TIMEOUT_SECONDS) for connection in connections), "a rank hangs"
        return [pickle.loads(connection.recv_bytes()) for connection in connections]

    def run(self, function, arguments):
        outcomes = self.outcomes(function, arguments)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def cuts(self, length):
        """Random lengths of shards. Some are empty."""
        inner = torch.randint(-length // 3, length, (self.size - 1,)).clamp(min=0).sort().values
        lengths = torch.tensor([0, *inner, length]).diff()
        return lengths[torch.randperm(self.size)].tolist()
