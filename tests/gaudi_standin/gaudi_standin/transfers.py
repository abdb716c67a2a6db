"""Copies between the host and the device.

- A blocking upload is a sync. After one that does not block, the next sync raises if the host tensor has changed
  (`copy_data_to_device` in tensor_utils.cpp and synapse_helpers/device.cpp). That is cautious: the bridge stages small
  uploads at once, so only a large one could really change on its way.
- A download that does not block is junk until a later event, or the device, has been waited for. It is refused for
  int64 where integers have 32 bits (`copy_hpu_lazy_D2H` in lazy_kernels.cpp; `_copy_from_d2h` in
  habana_eager/ops/copy_from.cpp). Recording an event is a `mark_step` (`HPUEvent::record`).
- With the tensor cache disabled, a graph may not cast or broadcast in a `copy_` into older state (`AddMemcpy` and
  `copy_hpu_lazy_D2D` in lazy_kernels.cpp).
"""

import torch

from gaudi_standin import execution, fp8, host_kernels, meter, recipes, settings, stats, weightless
from gaudi_standin.dispatch import DeviceOp, check_device, new_tensor
from gaudi_standin.dynamo import hide_from_dynamo
from gaudi_standin.execution import state
from gaudi_standin.tensors import allocation_of, host_alias, is_view

aten = torch.ops.aten
_copy_on_device = DeviceOp(aten.copy_.default)


def _cast(source, **options):
    if source.dtype in host_kernels.FLOAT8 and options.get("dtype") not in (None, source.dtype):
        source = fp8.decode(source)  # which refuses what is beyond the card's range
    return aten._to_copy(source, **options)


_cast_on_device = DeviceOp(aten._to_copy.default, _cast)


def _note_upload(source, converted, non_blocking):
    settings.refuse_late_changes()
    if settings.INTEGERS_ARE_32_BIT and not settings.WEIGHTLESS:
        host_kernels.check_int32_range(converted, "copy to the device")
    stats.count("uploads", tuple(converted.shape))
    meter.note_upload()
    if not non_blocking:
        execution.count_sync("blocking copy to the device")
    elif not settings.WEIGHTLESS:
        execution.start_sending(source)


def _values_of(source):
    return weightless.zeros_like(source) if settings.WEIGHTLESS else host_alias(source)


def _download(source):
    execution.wait_for_device("copy to the host")
    return _values_of(source)


def _start_download(source, options):
    """Only `to` does not block, since torch pins its target, and the stand-in has no other pinned memory."""
    if state.recording is not None:
        raise RuntimeError("copy to the host during HPU graph capture")
    if source.dtype is torch.int64 and settings.INTEGERS_ARE_32_BIT:
        raise RuntimeError("a non-blocking copy of int64 to the host is widened before it has arrived")
    recipes.flush()
    values = aten._to_copy(_values_of(source), **options)
    return execution.start_receiving(torch.empty_like(values), values)


def _freeze_into_graph(target):
    if state.recording is not None:
        alias = host_alias(target)
        state.recording.add(torch.Tensor.copy_, (alias, alias.clone()), {}, None, target)


def _refuse_lost_write(source, target):
    """The bridge lowers a casting or broadcasting copy to another op, whose result is not the state's own buffer."""
    recording = state.recording
    if recording is None or recording.caches_tensors or allocation_of(target) in recording.created:
        return
    if (source.dtype, source.shape) != (target.dtype, target.shape):
        raise RuntimeError(
            f"with the tensor cache disabled, a graph's copy_ into {target.dtype} {tuple(target.shape)} "
            f"needs that dtype and shape, not {source.dtype} {tuple(source.shape)}"
        )


@hide_from_dynamo
def copy_from(source, target, non_blocking=False):
    if target.is_cpu:
        return target.copy_(_download(source))
    if not source.is_cpu:
        _refuse_lost_write(source, target)
        return _copy_on_device(target, source)
    if is_view(target):  # a transfer fills a whole buffer, so a slice takes a device op as well
        whole = to_copy(source, dtype=target.dtype, device=target.device, non_blocking=non_blocking)
        return _copy_on_device(target, whole)
    execution.note_write(target, "copy to the device")
    alias = host_alias(target)
    _note_upload(source, alias if settings.WEIGHTLESS else alias.copy_(source), non_blocking)
    _freeze_into_graph(target)
    return target


@hide_from_dynamo
def to_copy(source, *, device=None, non_blocking=False, pin_memory=None, **options):
    if device is not None and device.type == "cpu":
        return _start_download(source, options) if non_blocking else aten._to_copy(_download(source), **options)
    check_device(device)
    if not source.is_cpu:
        return _cast_on_device(source, **options)
    if settings.WEIGHTLESS:
        host = weightless.run(aten._to_copy.default, [source], options)
    else:
        host = aten._to_copy(source.detach(), **options)
    _note_upload(source, host, non_blocking)
    target = new_tensor(host)
    _freeze_into_graph(target)
    return target
