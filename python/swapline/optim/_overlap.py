"""Decides which parameters may be updated behind the model's back, and when each must be ready."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from swapline.errors import InvalidArgumentError
from swapline.optim._guard import Guard, has_aliases, release_all, stand_in_for
from swapline.optim._model import Model
from swapline.optim._parts import Entry

Rules = Callable[[], list[tuple[str, dict[str, float]]]]


def _wait_for_own(module: torch.nn.Module, _: object) -> None:
    """Extensions take weights without asking. So do torch's fused layers, in evaluation."""
    release_all(module._parameters.values() if module.training else module.parameters())


def _wait_for_all(module: torch.nn.Module, _: object) -> None:
    release_all(module.parameters())


class Overlap:
    def __init__(
        self, module: torch.nn.Module, model: Model, rules: Rules, in_backward: bool
    ) -> None:
        self._model = model
        self._engine = model.engine
        self._rules = weakref.WeakMethod(rules)  # Hooks must not keep the optimizer alive.
        self._guards: dict[Entry, Guard] = {}
        self._stand_ins: dict[Entry, torch.Tensor] = {}
        self._step_is_open = False
        self._last_final: Entry | None = None
        self._accumulating = False
        self._hooks: list[Any] = []
        self.hidden = 0  # Parameters that the last step left to the background.

        entries = [model.entries[one] for one in module.parameters() if one in model.entries]
        if not entries:
            raise InvalidArgumentError("this model has none of the optimizer's parameters")
        is_distributed = model.ranks.count > 1 or any(
            isinstance(one, torch.nn.parallel.DistributedDataParallel) for one in module.modules()
        )
        if in_backward and is_distributed:
            raise InvalidArgumentError(
                "in_backward=True needs a single process: other ranks' gradients come later"
            )
        opaque = set(self._watch(module))
        staged = set(model.entries.values() if model.shared else model.staged)
        self._eligible = {
            entry: entry.parts[0].slot
            for entry in entries
            if entry not in staged and entry.parameter not in opaque
        }
        for entry, slot in self._eligible.items():
            if entry.parameter.requires_grad:
                self._engine.prefetch_state(slot)
            if entry.parameter.requires_grad and in_backward:
                hook = partial(self._gradient_is_final, entry)
                self._hooks.append(entry.parameter.register_post_accumulate_grad_hook(hook))

    def _watch(self, module: torch.nn.Module) -> Iterator[torch.Tensor]:
        """Adds hooks, and yields the parameters that no hook can cover."""
        if isinstance(module, torch.jit.ScriptModule) or module._compiled_call_impl is not None:
            yield from module.parameters()
        elif hasattr(module, "_orig_mod"):  # From torch.compile.
            self._hooks.append(module.register_forward_pre_hook(_wait_for_all, prepend=True))
        else:
            if module._parameters:
                self._hooks.append(module.register_forward_pre_hook(_wait_for_own, prepend=True))
            for child in module.children():
                yield from self._watch(child)

    def _can_hide(self, entry: Entry) -> bool:
        """Nothing can guard memory that another tensor is on."""
        parameter, gradient = entry.parameter, entry.parameter.grad
        return (
            type(parameter) is torch.nn.Parameter
            and type(gradient) is torch.Tensor
            and gradient.layout == torch.strided
            and not (gradient.requires_grad or has_aliases(parameter) or has_aliases(gradient))
        )

    def _hide(self, entry: Entry) -> Guard:
        parameter, stand_in = entry.parameter, self._stand_ins.get(entry)
        if stand_in is None or (stand_in.device, stand_in.shape) != (
            parameter.device,
            parameter.shape,
        ):
            stand_in = self._stand_ins[entry] = stand_in_for(parameter)
        wait = partial(self._engine.wait_for, self._eligible[entry])
        guard = self._guards[entry] = Guard(parameter, stand_in, wait)
        return guard

    def _gradient_is_final(self, final: Entry, _: torch.Tensor) -> None:
        if self._accumulating:
            return
        # One behind, since autograd holds on to a gradient until its hook has returned.
        entry, self._last_final = self._last_final, final
        if entry is None or entry is final or not (rules := self._rules()):
            return
        if not self._step_is_open:
            self.wait()
        if self._can_hide(entry):
            self._engine.start_update(
                self._eligible[entry], None if self._step_is_open else rules()
            )
            self._step_is_open = True
            torch.autograd.graph.increment_version(entry.parameter)
            self._hide(entry).awaits_step = True

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        before, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = before

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Around the engine's step. Afterwards, whatever is not hidden is up to date."""
        if not self._step_is_open:
            self.wait()
        hideable = [
            one for one in self._eligible if one not in self._guards and self._can_hide(one)
        ]
        self._last_final = None
        yield
        self._step_is_open = False
        try:
            for guard in self._guards.values():
                guard.awaits_step = False
            self._engine.wait_except([self._eligible[one] for one in (*self._guards, *hideable)])
            for entry in hideable:
                self._hide(entry)
            self.hidden = len(self._guards)
        except BaseException:
            self._engine.wait()
            raise

    def wait(self) -> None:
        self._engine.wait()
        if not self._step_is_open:
            self._release()

    def _release(self) -> None:
        for guard in self._guards.values():
            guard.release(wait=False)
        self._guards = {}

    def close(self) -> None:
        """Closes the engine, and gives the model back even if that reports a failure."""
        try:
            self._engine.close()
        finally:
            for hook in self._hooks:
                hook.remove()
            self._release()
