"""Carries objects over gloo, for ranks that are not known to share a host.

torch's store and gloo admit whoever reaches their ports, and unpickling a stranger's bytes runs their code. So each
message is signed with the job's secret, and checked before it is read. Nothing is encrypted.
"""

import contextlib
import hashlib
import hmac
import pickle
import secrets
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from optimum_gen.errors import InputError
from optimum_gen.parallel.job_secret import CURE, SECRET_FILE, job_secret

# A server's ranks wait in `share` for the next request. A dead peer ends the wait by closing its socket.
IDLE_TIMEOUT = timedelta(days=3650)
SIGNATURE_BYTES = hashlib.sha256().digest_size


class SignedObjects:
    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        secret = job_secret()
        self._messages = 0  # part of each signature, so that an earlier message cannot be sent again
        self._group = dist.new_group(backend="gloo", timeout=IDLE_TIMEOUT)
        cleanup.callback(self._destroy)
        # The secret may outlast the job. With a part from every rank in the key, no earlier job's message passes.
        self._key = hmac.digest(secret, b"".join(self._exchange(secrets.token_bytes(SIGNATURE_BYTES))), "sha256")
        self._require_same_key()

    def share(self, value: Any) -> Any:
        return self._broadcast(value, sender=0)

    def gather(self, value: Any) -> list[Any]:
        return [self._broadcast(value, sender) for sender in range(self._size)]

    def barrier(self) -> None:
        dist.barrier(group=self._group)

    def _exchange(self, digest: bytes) -> list[bytes]:
        """Each rank's digest, as plain bytes that nothing interprets."""
        own = torch.frombuffer(bytearray(digest), dtype=torch.uint8)
        received = [torch.empty_like(own) for _ in range(self._size)]
        dist.all_gather(received, own, group=self._group)
        return [bytes(each.tolist()) for each in received]

    def _require_same_key(self) -> None:
        """At the start, and on all ranks together, so that none is left waiting."""
        for rank, proof in enumerate(self._exchange(self._signature(b"%d" % self._rank))):
            if not hmac.compare_digest(proof, self._signature(b"%d" % rank)):
                raise InputError(
                    f"Ranks {self._rank} and {rank} have different secrets, so they cannot trust each other. {CURE} "
                    f"Without it, the hosts must share {SECRET_FILE}."
                )

    def _broadcast(self, value: Any, sender: int) -> Any:
        self._messages += 1
        message = bytearray()
        if self._rank == sender:
            pickled = pickle.dumps(value)
            message += self._signature(pickled) + pickled
        length = torch.tensor([len(message)], device="cpu")
        dist.broadcast(length, src=sender, group=self._group)
        if self._rank != sender:
            message = bytearray(int(length))
        dist.broadcast(torch.frombuffer(message, dtype=torch.uint8), src=sender, group=self._group)
        return value if self._rank == sender else self._checked(bytes(message), sender)

    def _checked(self, message: bytes, sender: int) -> Any:
        signature, pickled = message[:SIGNATURE_BYTES], message[SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._signature(pickled)):
            raise RuntimeError(f"A message from rank {sender} is not signed with this job's secret, and was not read.")
        return pickle.loads(pickled)

    def _signature(self, pickled: bytes) -> bytes:
        return hmac.digest(self._key, self._messages.to_bytes(8, "big") + pickled, "sha256")

    def _destroy(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group(self._group)
        del self._group
