"""Keeps bf16 models usable on CPUs without bf16 instructions."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class ProductsInFloat(TorchDispatchMode):
    """Multiplies bf16 matrices in fp32, since with AVX2 alone torch takes minutes over them."""

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        _types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in PRODUCTS and args[0].dtype == torch.bfloat16:
            return func(*(one.float() for one in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})
