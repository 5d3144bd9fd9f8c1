from __future__ import annotations

import click

from ....targets.cpu.machines import MACHINES
from ....targets.cuda.gpus import DEFAULT_ARCHITECTURES, GPUS


@click.command("targets")
def command() -> None:
    """List what `compile --target` takes."""
    runnable = [name for name, machine in MACHINES.items() if machine.runs_here]
    for name, machine in MACHINES.items():
        remark = "host" if [name] == runnable[:1] else "runs here" if name in runnable else ""
        click.echo(f"{name:<13}{remark:<11}{machine.examples}")
    click.echo(f"{'cuda':<24}The same as cuda:{','.join(f'sm_{number}' for number in DEFAULT_ARCHITECTURES)}")
    for number, gpu in GPUS.items():
        click.echo(f"{f'cuda:sm_{number}':<24}NVIDIA {gpu.examples}")
