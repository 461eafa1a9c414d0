from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from swapline import _core
from swapline._files import Paths, expanded


class _Packed(NamedTuple):
    saved: _core.SavedActivation
    dtype: torch.dtype
    device: torch.device
    shape: torch.Size
    order: list[int]  # Its dimensions as they lie in memory, outermost first.


def _stream_of(tensor: torch.Tensor) -> int:
    return torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else 0


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


class offload_activations(torch.autograd.graph.saved_tensors_hooks):
    """Within this context, what autograd saves goes to a pool of `memory`, and then to disk.

    Create it once and enter it for each forward pass. Parameters, and tensors of fewer than
    `least_bytes`, stay where they are.
    """

    def __init__(
        self, path: Paths, memory: int | str = "256MiB", least_bytes: int | str = "64KiB"
    ) -> None:
        hooks = _Hooks(
            _core.ActivationOffload(expanded(path), memory), _core.parse_size(least_bytes)
        )
        super().__init__(hooks.pack, hooks.unpack)
        self._hooks = hooks

    def __enter__(self) -> "offload_activations":  # type: ignore[override]
        super().__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._hooks.recent.clear()
        super().__exit__(*exception)

    def stats(self) -> dict[str, Any]:
        return self._hooks.engine.stats()


class _Hooks:
    def __init__(self, engine: _core.ActivationOffload, least_bytes: int) -> None:
        self.engine = engine
        self.least_bytes = max(least_bytes, 1)
        self.recent = WeakIdKeyDictionary()  # Neighbouring operations often save the same tensor.

    def _is_worth_moving(self, tensor: torch.Tensor) -> bool:
        base = tensor if tensor._base is None else tensor._base
        if isinstance(base, torch.nn.Parameter) or (base.is_leaf and base.requires_grad):
            return False  # Something else keeps it in memory anyway.
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if (
            type(tensor) is not torch.Tensor
            or not is_dense
            or not (tensor.is_cpu or tensor.is_cuda)
        ):
            return False
        is_broadcast = tensor.nbytes > tensor.untyped_storage().nbytes()
        return tensor.nbytes >= self.least_bytes and not is_broadcast

    def pack(self, tensor: torch.Tensor) -> _Packed | tuple[torch.Tensor, int]:
        if not self._is_worth_moving(tensor):
            return tensor.detach(), tensor._version
        packed: _Packed
        version, packed = self.recent.get(tensor, (None, None))
        if version != tensor._version:
            order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
            dense = tensor.detach().resolve_conj().resolve_neg().permute(order).contiguous()
            saved = self.engine.save(_as_bytes(dense), _stream_of(dense))
            packed = _Packed(saved, tensor.dtype, tensor.device, tensor.shape, order)
            self.recent[tensor] = (tensor._version, packed)
        return packed

    def unpack(self, packed: _Packed | tuple[torch.Tensor, int]) -> torch.Tensor:
        if not isinstance(packed, _Packed):
            kept, version = packed
            if kept._version != version:  # Hooks switch autograd's own check off.
                raise RuntimeError(
                    f"a {tuple(kept.shape)} tensor needed for gradient computation has been "
                    "modified by an inplace operation"
                )
            return kept
        out = torch.empty_permuted(
            packed.shape, packed.order, dtype=packed.dtype, device=packed.device
        )
        self.engine.load(packed.saved, _as_bytes(out.permute(packed.order)), _stream_of(out))
        return out
