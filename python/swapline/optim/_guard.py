"""Keeps everyone away from a parameter and its gradient while the engine is using their memory.

For that long the tensor has a class whose every torch function first waits. The few calls that
skip that hook find a stand-in for its data, and raise.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from swapline.errors import Error

BYPASSED = (
    "Swapline is still updating this tensor, and this call does not wait for it: pass "
    "tensor.detach() instead, or call optimizer.wait() first"
)

_PROPERTIES = "device dtype grad grad_fn is_cpu is_cuda is_leaf is_meta is_sparse layout ndim"
_METHODS = "__len__ dim element_size is_complex is_floating_point numel requires_grad_ size"
NEEDS_NO_DATA = {
    *(
        getattr(torch.Tensor, name).__get__
        for name in (*_PROPERTIES.split(), "requires_grad", "shape")
    ),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.Tensor.grad.__set__,  # type: ignore[union-attr]
}
ZEROES = {torch.Tensor.zero_, torch._foreach_zero_}

_guards: dict[int, "Guard"] = {}  # By the id of each tensor, which its guard keeps alive.


def has_aliases(tensor: torch.Tensor) -> bool:
    """Whether another tensor or array is on its memory. The storage object counts for one."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)


def stand_in_for(tensor: torch.Tensor) -> torch.Tensor:
    stand_in = torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    torch._C._set_storage_data_ptr_access_error_msg(stand_in.untyped_storage()._cdata, BYPASSED)
    return stand_in


class Guard:
    """Hides a plain parameter and its gradient until `release`, which calls `wait` first."""

    def __init__(
        self, parameter: torch.Tensor, stand_in: torch.Tensor, wait: Callable[[], None]
    ) -> None:
        gradient = parameter.grad
        assert gradient is not None
        self.gradient: torch.Tensor | None = gradient
        self.zero_later = False
        self.awaits_step = False  # Its update began during the backward pass.
        self._wait = wait
        self._lock = threading.Lock()
        # In this order: if two parameters share a gradient, its `data` ends the other's guard.
        self._hidden = [(one, one.data, type(one)) for one in (parameter, gradient)]
        parameter.data = stand_in
        gradient.data = stand_in if gradient.dtype == stand_in.dtype else stand_in_for(gradient)
        _guards[id(parameter)] = _guards[id(gradient)] = self
        parameter.__class__, gradient.__class__ = PendingParameter, PendingGradient

    def release(self, wait: bool = True) -> None:
        if wait and self._hidden:
            self._wait()
        with self._lock, torch._C.DisableTorchFunctionSubclass():
            for tensor, data, kind in self._hidden:
                tensor.data = data
                if self.zero_later and tensor is self.gradient:
                    data.zero_()
                tensor.__class__ = kind
                del _guards[id(tensor)]
            self._hidden, self.gradient = [], None


def release_all(tensors: Iterable[Any]) -> None:
    for tensor in tensors:
        if isinstance(tensor, _Pending):
            _release(tensor)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _release(tensor: "_Pending") -> None:
    if not (guard := _guards.get(id(tensor))):
        return
    if guard.awaits_step:
        raise Error(
            "with in_backward=True, weights and gradients cannot be used, clipped or unscaled "
            "between backward and step; run earlier passes within optimizer.accumulating()",
            "invalid_state",
        )
    guard.release()


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func in ZEROES:
        for tensor in _leaves(args):
            if isinstance(tensor, PendingGradient):
                _guards[id(tensor)].zero_later = True
            else:
                release_all([tensor])
                tensor.zero_()
        return args[0]
    if func not in NEEDS_NO_DATA:
        release_all(_leaves((args, kwargs)))
        if not any(isinstance(one, _Pending) for one in _leaves((args, kwargs))):
            return func(*args, **kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


class _Pending:
    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return _call(func, args, kwargs or {})

    # These two would otherwise record the class.
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _release(self)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _release(self)
        return self.__reduce_ex__(protocol)


class PendingParameter(_Pending, torch.nn.Parameter):
    pass


class PendingGradient(_Pending, torch.Tensor):
    pass
