"""Fills a model from a checkpoint."""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from swapline._checkpoint_reader import Checkpoint, Part, converted, is_plain_float
from swapline.errors import Error

MOST_LISTED = 12


@dataclass
class Weight:
    """One tensor of the model, under every name that it has."""

    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)
    holders: list[tuple[torch.nn.Module, str]] = field(default_factory=list)
    is_saved: bool = False  # Whether a checkpoint of this model would have it.
    parts: list[Part] = field(default_factory=list)  # Several if a tie is stored more than once.


def _listed(items: Sequence[str]) -> str:
    more = len(items) - MOST_LISTED
    return "; ".join(items[:MOST_LISTED]) + (f"; and {more} more" if more > 0 else "")


def _weights_of(model: torch.nn.Module) -> list[Weight]:
    weights: dict[int, Weight] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for key, value in {**vars(module), **module._parameters, **module._buffers}.items():
            if isinstance(value, torch.Tensor):
                weight = weights.setdefault(id(value), Weight(value))
                weight.names.append(f"{path}.{key}" if path else key)
                weight.holders.append((module, key))
                is_buffer = key in module._buffers and key not in module._non_persistent_buffers_set
                weight.is_saved |= is_buffer or key in module._parameters
    return list(weights.values())


def _name_in_checkpoint(
    model: torch.nn.Module, names: Sequence[str], stored: Iterable[str]
) -> dict[str, str]:
    """Hugging Face checkpoints come with and without the prefix of the base model."""
    base = getattr(model, "base_model_prefix", "")
    prefix = f"{base}."
    model_has_it = any(name.startswith(prefix) for name in names)
    if not base or model_has_it == any(name.startswith(prefix) for name in stored):
        return {name: name for name in names}
    return {name: name.removeprefix(prefix) if model_has_it else prefix + name for name in names}


def _problem_with(weight: Weight) -> str | None:
    tensor = weight.tensor
    if not weight.parts:
        if weight.is_saved:
            return "is missing from the checkpoint"
        return "is in no checkpoint, so build it off the meta device" if tensor.is_meta else None
    if tensor.is_meta and type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"is a {type(tensor).__name__}, which a plain tensor cannot replace"
    for part in weight.parts:
        converts = is_plain_float(part.dtype) and is_plain_float(tensor.dtype)
        if part.shape != tensor.shape or not (converts or part.dtype == tensor.dtype):
            return (
                f"is {tensor.dtype}{list(tensor.shape)}, but the checkpoint gives "
                f"{part.dtype}{list(part.shape)}"
            )
    return None


def _match(model: torch.nn.Module, checkpoint: Checkpoint) -> list[Weight]:
    """The weights to fill, with their parts. Raises unless that would complete the model."""
    weights = _weights_of(model)
    names = [name for weight in weights for name in weight.names]
    theirs = _name_in_checkpoint(model, names, checkpoint.stored_name)
    for weight in weights:
        if weight.is_saved or weight.tensor.is_meta:
            found = [theirs[n] for n in weight.names if theirs[n] in checkpoint.stored_name]
            parts = (checkpoint.part(name, [*weight.names, *found]) for name in found)
            weight.parts = list(dict.fromkeys(parts))
    if bad := [(w.names[0], problem) for w in weights if (problem := _problem_with(w))]:
        problems = _listed([f"{name!r} {problem}" for name, problem in bad])
        if "missing" in problems and hasattr(model, "tie_weights"):
            problems += " (after init_empty_weights, tied weights need model.tie_weights())"
        raise Error(f"the model cannot be filled: {problems}", "layout_mismatch", id=bad[0][0])
    checkpoint.require_patterns_used()

    used = {checkpoint.stored_name.get(name) for name in theirs.values()}
    expected = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    if unused := [
        repr(name)
        for name in sorted(set(checkpoint.stored_name.values()) - used)
        if not any(re.search(pattern, name) for pattern in expected)
    ]:
        warnings.warn(f"the model has no use for {_listed(unused)}", stacklevel=4)
    return [weight for weight in weights if weight.parts]


def _require_one_value(weight: Weight, checkpoint: Checkpoint) -> None:
    parts = [part._replace(dtype=weight.parts[0].dtype) for part in weight.parts]
    first, *others = (
        tensor.reshape(-1).view(torch.uint8)
        for tensor in checkpoint.load(parts, torch.device("cpu"))
    )
    if not all(torch.equal(first, other) for other in others):
        message = f"the model ties {[part.name for part in parts]}, which differ in the checkpoint"
        raise Error(message, "layout_mismatch", id=weight.names[0])


def _replace(weight: Weight, loaded: torch.Tensor) -> None:
    old = weight.tensor
    if isinstance(old, torch.nn.Parameter):
        loaded = torch.nn.Parameter(loaded, old.requires_grad)
    vars(loaded).update(vars(old))
    # Not setattr, whose hooks may copy the tensor and so undo a tie.
    for module, key in weight.holders:
        for table in (module._parameters, module._buffers, vars(module)):
            if key in table:
                table[key] = loaded  # type: ignore[assignment]
    weight.tensor = loaded


def fill_model(
    model: torch.nn.Module, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None
) -> dict[str, torch.Tensor]:
    weights = _match(model, checkpoint)
    for weight in weights:
        if len(weight.parts) > 1:
            _require_one_value(weight, checkpoint)

    absent = [weight for weight in weights if weight.tensor.is_meta]
    parts = [w.parts[0]._replace(dtype=converted(w.tensor.dtype, dtype)) for w in absent]
    loaded = checkpoint.load(parts, device)

    # What has memory already keeps it, for the sake of whoever refers to it.
    present = [weight for weight in weights if not weight.tensor.is_meta]
    targets = [weight.tensor.detach().contiguous() for weight in present]
    checkpoint.read([weight.parts[0] for weight in present], targets)
    for weight, target in zip(present, targets, strict=True):
        if not weight.tensor.is_contiguous():
            weight.tensor.detach().copy_(target)
        torch.autograd.graph.increment_version(weight.tensor)

    for weight, tensor in zip(absent, loaded, strict=True):
        _replace(weight, tensor)
    return {name: weight.tensor.detach() for weight in weights for name in weight.names}
