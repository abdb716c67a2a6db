"""An update in two passes: all of it is checked first, and only then is any of it written."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optimum_gen.devices.base import Device
from optimum_gen.devices.overwriting import Writer, find_writer
from optimum_gen.errors import InputError
from optimum_gen.loading import wrappers
from optimum_gen.loading.checkpoint import some
from optimum_gen.loading.updating import checks
from optimum_gen.loading.updating.catalog import Catalog, Pieces, Target, whole
from optimum_gen.model.config_fields import Config

# Containers whose tensors all exist side by side.
HELD_AT_ONCE: tuple[type, ...] = (dict, type({}.items()), list, tuple)
MEMORY_REMEDY = "Call sleep() first, or give the tensors on the CPU."


class _Given(NamedTuple):
    """This rank's part of one tensor of an update."""

    name: str
    pieces: Pieces


@dataclass
class _Change:
    """What an update has for one weight."""

    target: Target
    given: dict[int, _Given] = field(default_factory=dict)  # by position, which is 0 unless the weight is joined
    writer: Writer | None = None  # None on a rank that holds nothing of the weight

    @property
    def name(self) -> str:
        return next(iter(self.given.values())).name

    def values(self) -> Tensor:
        parts = [_joined(self.given[position].pieces, self.target.dtype) for position in sorted(self.given)]
        return parts[0] if len(parts) == 1 else torch.cat([part.cpu() for part in parts])


class Update:
    """New weights that have passed every check."""

    def __init__(self) -> None:
        self.changes: dict[tuple[int, str], _Change] = {}  # by weight

    def digest(self) -> str:
        """Equal on ranks that were given the same names."""
        names = sorted({given.name for change in self.changes.values() for given in change.given.values()})
        return hashlib.sha256("\n".join(names).encode()).hexdigest()


class Weights:
    """The weights of a running model, as one rank holds them."""

    def __init__(
        self, catalogs: Callable[[], list[Catalog]], device: Device, config: Config, wrapper_type: str | None
    ) -> None:
        """`wrapper_type` is that of the multimodal model whose text model has this `config`."""
        self._make_catalogs, self._device = catalogs, device
        self._config, self._wrapper_type = config, wrapper_type
        self._unfinished: dict[tuple[int, str], str] = {}  # the names in an update that was cut short, by weight

    @property
    def refusal(self) -> str | None:
        """Why the model must not run now, if it must not."""
        if not self._unfinished:
            return None
        return (
            "An update of the weights was cut short, so some are old and some are new. "
            f"Call update_weights again with {some(list(dict.fromkeys(self._unfinished.values())))}."
        )

    def check(self, named_tensors: Any, reads_to_end: bool) -> Update:
        """Refuse the update, or make it ready. Nothing changes either way.

        With `reads_to_end`, an iterator is used up even then, since other ranks may wait in it for this one.
        """
        pairs = checks.pairs_of(named_tensors)
        # An iterator may refill or free a tensor's memory as soon as it is asked for the next.
        is_held = isinstance(named_tensors, HELD_AT_ONCE)
        update, is_empty = Update(), True
        try:
            own_memory = self._own_memory()
            for name, tensor in map(checks.unpacked, pairs):
                is_empty = False
                may_change = not is_held or tensor.untyped_storage().data_ptr() in own_memory
                with self._on_device():
                    self._add(update, name, tensor, keeps_copy=may_change)
        except InputError:
            for _ in pairs if reads_to_end else ():
                pass
            raise
        if is_empty and isinstance(named_tensors, Iterator):
            raise InputError("update_weights got an iterator without tensors. It may have been used up before.")
        for change in update.changes.values():
            _require_all_parts(change)
        return update

    def write(self, update: Update) -> None:
        """No step may be running. If this is cut short, `refusal` holds until the same weights have been written."""
        self._device.synchronize()
        self._unfinished |= {weight: change.name for weight, change in update.changes.items()}
        with self._on_device():
            for change in update.changes.values():
                if change.writer is not None:
                    change.writer(change.values())
                    self._device.flush()  # which frees the copies that it took
            self._device.synchronize()  # the caller may change its tensors from here on
        for weight in update.changes:
            del self._unfinished[weight]

    @functools.cached_property
    def _catalogs(self) -> list[Catalog]:
        """Made at the first update, which most runs never have. The first that claims a name decides on it."""
        return self._make_catalogs()

    def _own_memory(self) -> set[int]:
        """The storages of the model's weights. A tensor in one of them could be overwritten before it is read."""
        targets = itertools.chain.from_iterable(each for catalog in self._catalogs for each in catalog.targets.values())
        modules = {target.module for target in targets if isinstance(target.module, nn.Module)}
        return {weight.untyped_storage().data_ptr() for module in modules for weight in module.parameters()}

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        # What is made here may outlive the call, so it must not become an inference tensor of the caller's.
        explaining_memory = self._device.explaining_memory("updating the weights", MEMORY_REMEDY)
        with torch.inference_mode(False), torch.no_grad(), explaining_memory:
            yield

    def _add(self, update: Update, name: str, tensor: Tensor, keeps_copy: bool) -> None:
        if self._wrapper_type == wrappers.RELEASED_TRANSPOSED:
            tensor = wrappers.upright(self._config, name, tensor)
        targets = self._targets_of(name, tensor)
        for target in {(each.shape, each.dtype): each for each in targets}.values():
            checks.check_tensor(name, tensor, target)
        for target in targets:
            change = update.changes.setdefault(target.weight, _Change(target))
            pieces = target.own_pieces(tensor)
            if target.position in change.given:
                _require_tied_twin(change.given[target.position], _Given(name, pieces), target)
                continue
            if pieces[0]:
                change.writer = _writer_of(name, target)
                if keeps_copy:  # on the host, so that the device never holds the model twice
                    pieces = whole(_joined(pieces, target.dtype).to("cpu", copy=True))
            change.given[target.position] = _Given(name, pieces)

    def _targets_of(self, name: str, tensor: Tensor) -> list[Target]:
        """No targets for a tensor that loading would pass over too."""
        is_wrapped = self._wrapper_type is not None
        own_name = wrappers.text_name(name) if is_wrapped else name
        catalog = next((each for each in self._catalogs if each.claims(own_name)), None)
        if catalog is None:  # a part for images or sound that is not loaded
            if is_wrapped:
                return []
            raise checks.unknown_name(name, ())
        own_name = catalog.respell(own_name)
        if own_name in catalog.targets:
            return catalog.targets[own_name]
        if catalog.is_spare(own_name, tensor):
            return []
        raise checks.unknown_name(name, catalog.targets)


def _writer_of(name: str, target: Target) -> Writer:
    writer = find_writer(target.module, target.path)
    if writer is None:
        raise InputError(f"{name} was put into a form that cannot be updated, as it was loaded. Load a new Generator.")
    return writer


def _joined(pieces: Pieces, dtype: torch.dtype) -> Tensor:
    views, axis = pieces
    return (views[0] if len(views) == 1 else torch.cat(views, axis)).to(dtype)


def _require_tied_twin(first: _Given, second: _Given, target: Target) -> None:
    """A weight may come twice only under the names of a tie, and with the same values."""
    if first.name == second.name:
        raise InputError(f"{first.name} is given twice.")
    if not target.is_tied:
        raise InputError(f"{first.name} and {second.name} name the same weight. Give only one of them.")
    if not second.pieces[0]:
        return
    one, other = (_joined(given.pieces, target.dtype) for given in (first, second))
    if one.device != other.device:
        one, other = one.cpu(), other.cpu()
    if not torch.equal(one, other):
        raise InputError(
            f"{first.name} and {second.name} are tied in this model, and their new values differ. "
            "Give one of them, or load a model whose config does not set tie_word_embeddings."
        )


def _require_all_parts(change: _Change) -> None:
    missing = [name for position, name in enumerate(change.target.joined_from) if position not in change.given]
    if missing:
        raise InputError(f"{change.name} is joined with {some(missing)} here. Give them in the same update.")
