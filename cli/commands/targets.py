from __future__ import annotations

import click

from .. import options
from ..terminal import show_json, show_table


@click.command("targets", epilog=options.examples("targets", "targets --json"))
@options.as_json
def command(as_json: bool) -> None:
    """List what `compile --target` takes."""
    from ...targets.cortex_m.cores import CORES
    from ...targets.cpu.machines import MACHINES, find_machine
    from ...targets.cuda.gpus import DEFAULT_ARCHITECTURES, GPUS
    from ...targets.wasm.target import WASM32

    examples = {machine.name: machine.examples for machine in (*MACHINES.values(), *CORES.values(), WASM32)}
    examples["cuda"] = f"The same as cuda:{','.join(f'sm_{number}' for number in DEFAULT_ARCHITECTURES)}"
    examples |= {f"cuda:sm_{number}": f"NVIDIA {gpu.examples}" for number, gpu in GPUS.items()}
    runnable = [name for name, machine in MACHINES.items() if machine.runs_here]
    host = [find_machine("host").name] if runnable else []
    if as_json:
        show_json({"host": next(iter(host), None), "cpus_that_run_here": runnable, "targets": examples})
        return
    remarks = dict.fromkeys(runnable, "runs here") | dict.fromkeys(host, "host")
    show_table([(name, (remarks.get(name, ""), "green"), text) for name, text in examples.items()], "<<<")
