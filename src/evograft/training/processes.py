"""Runs updates in processes of their own, which `accelerate` joins into one group.

Each process loads the model once, and reads jobs from its standard input. It exits when that is
closed, so none outlives a run that is killed. The group meets through a file, and talks only on
the loopback interface.
"""

from __future__ import annotations

import os
import pickle
import queue
import subprocess
import sys
import threading
from concurrent.futures import as_completed
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from evograft.core.errors import InputError, Rejected, RunStopped
from evograft.core.secrets import redact
from evograft.core.text import one_line
from evograft.core.threads import run_in_thread
from evograft.executors.channel import SerializedError
from evograft.models.open_weights import Checkpoint
from evograft.training.updates import TrainedAdapter, TrainerSettings, UpdateJob

LOG_CHARS = 600  # from the end of what a process printed before it died


class ProcessGroup:
    """The processes that train one model. After any error but `Rejected`, it has to be closed."""

    def __init__(self, checkpoint: Checkpoint, settings: TrainerSettings) -> None:
        self._resources = ExitStack()
        self._folder = Path(self._resources.enter_context(TemporaryDirectory(prefix="evograft-")))
        self._setup: Any = checkpoint, settings, self._folder / "store"
        self._processes = [self._start(n, settings.processes) for n in range(settings.processes)]

    def __call__(self, job: UpdateJob) -> TrainedAdapter:
        message = pickle.dumps((self._setup, job))
        ranks = range(len(self._processes))
        answers = [run_in_thread(partial(self._exchange, rank, message)) for rank in ranks]
        for answer in as_completed(answers):
            # The others would wait for ever for one that has failed. All reach a rejection.
            if not isinstance(answer.exception(), Rejected):
                answer.result()
        return answers[0].result()

    def close(self) -> None:
        self._resources.close()

    def _start(self, rank: int, count: int) -> subprocess.Popen[bytes]:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        variables = {
            "OMP_NUM_THREADS": max(1, (os.cpu_count() or 1) // count),
            **os.environ,
            **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback),
            **dict.fromkeys(["RANK", "LOCAL_RANK"], rank if count > 1 else -1),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], count),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        with (self._folder / f"{rank}.log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={name: str(value) for name, value in variables.items()},
                start_new_session=True,  # Ctrl-C is for the run, which then closes the group
            )
        self._resources.callback(_stop, process)
        return process

    def _exchange(self, rank: int, message: bytes) -> TrainedAdapter:
        process = self._processes[rank]
        assert process.stdin and process.stdout
        try:
            process.stdin.write(message)
            process.stdin.flush()
            answer: TrainedAdapter | SerializedError = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            status, log = process.wait(), self._folder / f"{rank}.log"
            said = one_line(redact(log.read_text(errors="replace"))[-LOG_CHARS:], LOG_CHARS)
            raise RunStopped(
                f"A training process ended with status {status}, as it does when the machine's "
                f"memory runs out. A resume repeats only this update. {said}".strip()
            ) from None
        if isinstance(answer, SerializedError):
            raise answer.to_error()
        return answer


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


def _join_group(checkpoint: Checkpoint, settings: TrainerSettings, store: Path) -> Any:
    """Returns this process's `LoraTrainer`."""
    import torch
    from accelerate import (
        Accelerator,
        DistributedDataParallelKwargs,
        FullyShardedDataParallelPlugin,
        ParallelismConfig,
    )

    from evograft.training.lora import LoraTrainer

    device, count = checkpoint.choose_device(), settings.processes
    if count == 1:
        return LoraTrainer(lambda: checkpoint.load_network(device).to(device), settings)
    on_gpus, rank = torch.device(device).type == "cuda", int(os.environ["RANK"])
    if on_gpus and (found := torch.cuda.device_count()) < count:
        raise InputError(f"processes={count} needs as many GPUs, and {found} can be seen.")
    if on_gpus:
        torch.cuda.set_device(rank)
    backend = "nccl" if on_gpus else "gloo"
    torch.distributed.init_process_group(backend, store.as_uri(), world_size=count, rank=rank)
    # A model may have layers that text does not reach, such as those for images.
    options = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    accelerator = Accelerator(cpu=not on_gpus, mixed_precision="no", kwargs_handlers=[options])
    if settings.fsdp:
        # With no mesh, torch would shard on any GPU that there is, even if the CPU was asked for.
        layout = accelerator.state.parallelism_config = ParallelismConfig(dp_shard_size=count)
        accelerator.state.device_mesh = layout.build_device_mesh(accelerator.device.type)
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
        )
    load = partial(checkpoint.load_network, str(accelerator.device))
    return LoraTrainer(load, settings, accelerator)


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not reach the answers
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read() -> None:
        try:
            while True:
                inbox.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=read, daemon=True).start()
    trainer = None
    while True:
        setup, job = inbox.get()
        try:
            trainer = trainer or _join_group(*setup)
            answer = trainer(job)
        except Exception as error:  # torch's errors have no common class
            answer = SerializedError.from_error(error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
