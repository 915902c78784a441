"""The program of an engine's process: it obeys the trainer, and decodes between commands."""

import os
import sys
import traceback
from multiprocessing.connection import Connection

from grpo.processes import die_with_parent


def serve(trainer: Connection) -> None:
    from grpo.sampling.vllm_engine import Engine

    _, arguments = trainer.recv()
    engine = Engine(*arguments)
    trainer.send(None)
    while True:
        while engine.is_busy() and not trainer.poll():
            for finished in engine.step():
                trainer.send(finished)
        method, arguments = trainer.recv()
        getattr(engine, method)(*arguments)
        trainer.send(None)


if __name__ == "__main__":
    die_with_parent()
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    try:
        serve(Connection(descriptor))
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)  # vLLM's own shutdown can wait for ever on a dead worker
