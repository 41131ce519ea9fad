"""A stage's ranks as threads of this process, over gloo, which spares each rank its imports."""

import threading
from concurrent.futures import Future, as_completed

from torch.distributed import HashStore

from aioinfer.base.progress import Progress
from aioinfer.distributed.collectives import Collectives
from aioinfer.distributed.probe import probe
from aioinfer.machine.device import Device
from aioinfer.specs.parallel import ParallelState


class TakingTurns(Collectives):
    """Only the rank with the turn runs Python, since Triton's interpreter is not thread-safe."""

    def __init__(self, parallel, turn):
        super().__init__(parallel, Device(), Progress())
        self.turn = turn

    def _call(self, collective, *args, **options):
        self.turn.release()
        try:
            return collective(*args, **options)
        finally:
            self.turn.acquire()


def on_ranks(tp_size, dcp_size, work, collectives_type=TakingTurns):
    """Return each rank's `work(rank=(parallel, collectives), **the flags for that layout)`."""
    store, turn = HashStore(), threading.Lock()
    results = [Future() for _ in range(tp_size)]
    flags = {"tensor_parallel_size": tp_size, "decode_context_parallel_size": dcp_size}

    def be_rank(rank):
        parallel = ParallelState(rank, tp_size, dcp_size=dcp_size)
        collectives = collectives_type(parallel, turn)
        with turn:
            try:
                collectives.connect(store)
                probe(collectives, parallel, Device(), Progress())
                result = work(rank=(parallel, collectives), **flags)
                collectives.all_reduce_min(0)  # no rank leaves while another still needs it
                results[rank].set_result(result)
            except BaseException as error:
                results[rank].set_exception(error)

    threads = [threading.Thread(target=be_rank, args=[n], daemon=True) for n in range(tp_size)]
    for thread in threads:
        thread.start()
    for result in as_completed(results):  # the first error is the cause of any others
        result.result()
    for thread in threads:
        thread.join()
    return [result.result() for result in results]
