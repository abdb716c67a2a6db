"""The "hccl" backend: gloo on loopback, given host aliases of device tensors."""

import warnings

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from gaudi_standin import execution, meter, recipes, settings, stats
from gaudi_standin.backend import DEVICE, DISPATCH_KEY, reduction_code
from gaudi_standin.dynamo import hide_from_dynamo
from gaudi_standin.execution import state
from gaudi_standin.tensors import allocation_of, host_alias, layout_of, tensors_in

_library = torch.library.Library("c10d", "IMPL")


def _create_backend(store, rank, world_size, timeout):
    settings.refuse_late_changes()
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, world_size, options)


def _gloo(group):
    return dist.ProcessGroup.unbox(group)._get_backend(DEVICE)


def _aliases(name, value):
    if isinstance(value, list):
        return [_aliases(name, item) for item in value]
    if value.is_cpu:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found hpu:0 and cpu in {name}")
    if not value.is_contiguous():  # gloo would silently work on the wrong elements
        raise RuntimeError(f"{name} needs contiguous tensors")
    return host_alias(value)


def _run(name, start, operands, options):
    """Runs a collective to its end. It writes to its first operand."""
    settings.refuse_late_changes()
    if state.recording is not None and not settings.LAZY_COLLECTIVES:
        raise RuntimeError(f"{name} during HPU graph capture needs PT_HPU_ENABLE_LAZY_COLLECTIVES=true")
    aliases = _aliases(name, operands)
    if settings.LAZY and settings.LAZY_COLLECTIVES:
        recipes.add_collective((name, *(layout_of(tensor) for tensor in tensors_in(operands))))
    else:
        recipes.flush()
    for target in tensors_in(operands[0]):
        execution.note_write(target, name)
    stats.count("collectives", name)
    stats.counts["ops"] += 1
    meter.charge_collective(name, operands[0])

    def finish():
        work = start(*aliases, options)
        work.wait()
        return work

    if state.recording is not None:
        state.recording.add(finish, (), {}, None, operands)
        state.recording.keep(map(allocation_of, tensors_in(operands[0])))
    return finish().boxed()


@hide_from_dynamo
def _all_reduce(tensors, group, reduce_op, *rest):
    options = c10d.AllreduceOptions()
    options.reduceOp = dist.ReduceOp(dist.ReduceOp.RedOpType(reduction_code(reduce_op)))
    return tensors, _run("all_reduce", _gloo(group).allreduce, [tensors], options)


@hide_from_dynamo
def _broadcast(tensors, group, root_rank, root_tensor, *rest):
    options = c10d.BroadcastOptions()
    options.rootRank, options.rootTensor = root_rank, root_tensor
    return tensors, _run("broadcast", _gloo(group).broadcast, [tensors], options)


@hide_from_dynamo
def _all_gather(outputs, inputs, group, *rest):
    return outputs, _run("all_gather", _gloo(group).allgather, [outputs, inputs], c10d.AllgatherOptions())


def _gather_flat(group, output, part):
    gloo = _gloo(group)

    def start(output, part, options):  # a card takes stacked as well as concatenated outputs
        return gloo._allgather_base(output.view(-1), part.view(-1), options)

    return _run("all_gather_into_tensor", start, [output, part], c10d.AllgatherOptions())


@hide_from_dynamo
def _all_gather_into_tensor(output, part, group, *rest):
    return output, _gather_flat(group, output, part)


@hide_from_dynamo
def _all_gather_into_tensors(outputs, parts, group, *rest):
    """The form that torch.compile turns all_gather_into_tensor into."""
    works = [_gather_flat(group, output, part) for output, part in zip(outputs, parts, strict=True)]
    return works[-1]


@hide_from_dynamo
def _barrier(tensor, group, *rest):
    execution.wait_for_device("barrier")
    stats.count("collectives", "barrier")
    work = _gloo(group).barrier(c10d.BarrierOptions())
    work.wait()
    return work.boxed()


def install():
    dist.Backend.register_backend("hccl", _create_backend, devices=["hpu"])
    kernels = {
        "allreduce_": _all_reduce,
        "broadcast_": _broadcast,
        "allgather_": _all_gather,
        "_allgather_base_": _all_gather_into_tensor,
        "allgather_into_tensor_coalesced_": _all_gather_into_tensors,
        "barrier": _barrier,
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch has kernels of its own here, which hand gloo the device tensors
        for name, kernel in kernels.items():
            _library.impl(name, kernel, DISPATCH_KEY)
