"""The small first collective of every distributed call."""

import hashlib
from types import TracebackType
from typing import NamedTuple

import torch
import torch.distributed as dist

# NotImplementedError is a RuntimeError, so it comes before it.
_ERROR_TYPES = (IndexError, TypeError, ValueError, NotImplementedError, RuntimeError)
_MESSAGE_BYTES = 1024


class _Header(NamedTuple):
    call: int
    shard: int  # 0 is equal to every rank's
    error: int  # 0, or 1 + a place in _ERROR_TYPES
    terms: int
    low_bit: int
    high_bit: int
    has_specials: int


def _fingerprint(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little") + 1 if text else 0


class Agreement:
    """Wraps a rank's local work. On leaving it, either every rank raises or none does.

    Inside, set the attributes to describe this rank's share. Afterwards the bits and
    ``has_specials`` cover every rank, and ``counts`` has each rank's ``count``.
    """

    def __init__(self, op: str, group: "dist.ProcessGroup | None", tensor: torch.Tensor) -> None:
        self.op = f"torchops.distributed.{op}"
        self.group = group
        self.rank = dist.get_rank(group)
        if self.rank < 0:
            raise ValueError(f"{self.op}(): this process is not in the group")
        self.world_size = dist.get_world_size(group)
        self._tensor = tensor
        # What must be equal on all ranks. An empty `shard` matches any.
        self.call = self.shard = ""
        self.count = 0
        self.counts: list[int] = []
        # The finite sums are multiples of 2^low_bit below 2^high_bit quanta; 0 and 0 for zeros.
        self.low_bit = self.high_bit = 0
        self.has_specials = False

    def __enter__(self) -> "Agreement":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None and not isinstance(error, Exception):
            return
        call = ""
        if error is None:
            call = f"{self.op}({self._tensor.dtype} on {self._tensor.device.type}, {self.call})"
        headers = self._exchange(call, error)
        if failed := [rank for rank, header in enumerate(headers) if header.error]:
            message = self._gather_text(str(error))[failed[0]]
            raised = _ERROR_TYPES[headers[failed[0]].error - 1]
            raise raised(f"{self.op}() failed on rank {failed[0]}: {message}") from error
        if len({h.call for h in headers}) > 1 or len({h.shard for h in headers} - {0}) > 1:
            texts = self._gather_text(f"{call} {self.shard}".strip())
            lines = [f"rank {texts.index(text)}: {text}" for text in dict.fromkeys(texts)]
            raise RuntimeError("\n  ".join([f"{self.op}(): the ranks' calls disagree", *lines]))
        self.counts = [header.terms for header in headers]
        self.low_bit = min((header.low_bit for header in headers if header.high_bit), default=0)
        self.high_bit = max(header.high_bit for header in headers)
        self.has_specials = any(header.has_specials for header in headers)

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's ``tensor``, stacked."""
        gathered = tensor.new_empty(self.world_size, *tensor.shape)
        dist.all_gather(list(gathered), tensor, self.group)
        return gathered

    def _exchange(self, call: str, error: Exception | None) -> list[_Header]:
        codes = (code for code, kind in enumerate(_ERROR_TYPES, 1) if isinstance(error, kind))
        code = 0 if error is None else next(codes, len(_ERROR_TYPES))
        bits = (self.low_bit, self.high_bit, self.has_specials)
        header = _Header(_fingerprint(call), _fingerprint(self.shard), code, self.count, *bits)
        return [_Header(*row) for row in self._gather_numbers(list(header), torch.int64)]

    def _gather_text(self, text: str) -> list[str]:
        own = text.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        rows = self._gather_numbers(list(own), torch.uint8)
        return [bytes(row).decode(errors="replace").rstrip() for row in rows]

    def _gather_numbers(self, numbers: list[int], dtype: torch.dtype) -> list[list[int]]:
        # The backend picks the device, since the argument's may be the very thing that is wrong.
        device = torch.device("cpu" if "cpu:" in dist.get_backend_config(self.group) else "cuda")
        if device.type == "cuda" and getattr(self._tensor, "is_cuda", False):
            device = self._tensor.device
        return self.gather(torch.tensor(numbers, dtype=dtype, device=device)).tolist()
