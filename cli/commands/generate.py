from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING

import click

from .. import options
from ..terminal import printable, progress, remark

if TYPE_CHECKING:
    from ...integrations.generation.generating import Generation


@click.command(
    "generate",
    short_help="Let a language model answer a prompt.",
    epilog=options.examples(
        'generate smollm2 "Why is the sky blue?"',
        'generate hf://HuggingFaceTB/SmolLM2-135M-Instruct "Tell a story" --temperature 0.7 --top-p 0.9 --seed 1',
        "generate smollm2/int4.onnx - --precision medium < prompt.txt",
    ),
)
@click.argument("source", metavar="FOLDER")
@click.argument("prompt")
@click.option("--system", metavar="TEXT", help="A system message, to go before the prompt.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option("--max-tokens", type=int, default=512, metavar="N", help="The most to generate; by default 512.")
@click.option("--temperature", type=float, default=0.0, metavar="T", help="By default 0, for the likeliest token.")
@click.option("--top-p", type=float, default=1.0, metavar="P", help="Draw from the likeliest that together have this.")
@click.option("--seed", type=int, metavar="N", help="Makes the draws repeat.")
@options.precision
@options.threads
def command(
    source: str,
    prompt: str,
    system: str | None,
    raw: bool,
    max_tokens: int,
    temperature: float,
    top_p: float,
    seed: int | None,
    precision: str | None,
    threads: int | None,
) -> None:
    """Print a language model's answer as it comes. A PROMPT of - is read from standard input.

    FOLDER is as Optimum or onnxruntime-genai's builder writes it, or one .onnx in it, or hf://OWNER/REPO.
    """
    from ...integrations.generation.generating import generate

    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw leaves out.")
    if prompt == "-":
        prompt = sys.stdin.read()
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": prompt}]
    with progress("Compiling"):
        generation = generate(
            source, prompt if system is None else messages, max_tokens=max_tokens, temperature=temperature,
            top_p=top_p, seed=seed, chat=not raw, precision=precision or "highest", threads=threads,
        )  # fmt: skip
    for text in generation:
        # Whatever else is not printable belongs to the text: a joiner, or a space that does not break.
        click.echo(re.sub(r"[\0-\b\v-\x1f\x7f-\x9f]", lambda match: printable(match[0]), text), nl=False)
    click.echo()
    _summarise(generation, max_tokens)


def _summarise(generation: Generation, max_tokens: int) -> None:
    count = len(generation.tokens)
    if not generation.is_complete:
        remark("Stopped at --max-tokens." if count == max_tokens else "Stopped, since the model's context is full.")
    reading = generation.prompt_length / generation.prompt_seconds
    text = f"Prompt: {generation.prompt_length} tokens, {reading:.0f} tokens a second."
    if count > 1:
        text += f" Answer: {count} tokens, {(count - 1) / generation.decoding_seconds:.1f} tokens a second."
    remark(text)
