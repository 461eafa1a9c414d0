"""torch's optimizers, with their arguments and defaults, and their state on disk.

`foreach` and `fused` choose among torch's implementations of the same rule, so any value suits.
"""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from swapline.optim._base import Group, RuleSpec, SwapOptions, SwappedOptimizer

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Lion", "SwapOptions", "SwappedOptimizer"]

Number = float | torch.Tensor


def _numbers(group: Group, *keys: str) -> dict[str, float]:
    values = {key: float(group[key]) for key in ("lr", "weight_decay", "maximize", *keys)}
    if "betas" in group:
        values["beta1"], values["beta2"] = map(float, group["betas"])
    return values


class Adam(SwappedOptimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[SwapOptions],
    ) -> None:
        defaults: Group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        defaults.update(amsgrad=amsgrad)
        defaults.update(maximize=maximize, foreach=foreach, capturable=capturable, fused=fused)
        defaults.update(
            differentiable=differentiable, decoupled_weight_decay=decoupled_weight_decay
        )
        super().__init__(params, defaults, **options)

    def _rule_of(self, group: Group) -> RuleSpec:
        name = "adamw" if group["decoupled_weight_decay"] else "adam"
        return name, _numbers(group, "eps", "amsgrad")


class AdamW(Adam):
    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[SwapOptions],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            **options,
        )

    def _rule_of(self, group: Group) -> RuleSpec:
        # As in torch, even after loading Adam's state.
        return super()._rule_of({**group, "decoupled_weight_decay": True})


class SGD(SwappedOptimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[SwapOptions],
    ) -> None:
        defaults: Group = dict(lr=lr, momentum=momentum, dampening=dampening, nesterov=nesterov)
        defaults.update(weight_decay=weight_decay, maximize=maximize, foreach=foreach, fused=fused)
        super().__init__(params, {**defaults, "differentiable": differentiable}, **options)

    def _rule_of(self, group: Group) -> RuleSpec:
        return "sgd", _numbers(group, "momentum", "dampening", "nesterov")


class Adagrad(SwappedOptimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[SwapOptions],
    ) -> None:
        defaults: Group = dict(lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps)
        defaults.update(initial_accumulator_value=initial_accumulator_value, maximize=maximize)
        defaults.update(foreach=foreach, differentiable=differentiable, fused=fused)
        super().__init__(params, defaults, **options)

    def _rule_of(self, group: Group) -> RuleSpec:
        return "adagrad", _numbers(group, "lr_decay", "initial_accumulator_value", "eps")

    def _unstepped_state(self, group: Group, parameter: torch.Tensor) -> dict[str, Any]:
        """torch's Adagrad expects state for every parameter."""
        (total,) = self._mover.allocate_like([parameter])
        start = group["initial_accumulator_value"]
        return {"step": torch.tensor(0.0, device="cpu"), "sum": total.fill_(start)}


class Lion(SwappedOptimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-4,
        betas: tuple[Number, Number] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **options: Unpack[SwapOptions],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, defaults, **options)

    def _rule_of(self, group: Group) -> RuleSpec:
        return "lion", _numbers(group)
