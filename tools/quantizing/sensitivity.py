"""Measures how much of the output's error each site would cause by itself.

One compilation serves them all. It computes each layer both ways, and an extra input says which result goes on.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto, helper

from .editing import Editor, Form
from .judging import Outputs, judge, outputs_of
from .layers import Layer
from .network import Network
from .options import Plan
from .samples import Feeds
from .sites import Progress, Site


def sensitivities(
    network: Network, plan: Plan, samples: Sequence[Feeds], references: Sequence[Outputs], say: Progress
) -> dict[Site, float]:
    """The squared relative error with only that site quantized as in the `plan`."""
    say("Compiling a probe")
    editor = Editor(network)
    choice = editor.fresh_name("choice")
    editor.network.model.graph.input.append(helper.make_tensor_value_info(choice, TensorProto.INT64, []))
    forms: dict[Layer, Form] = {
        layer: functools.partial(_switched, layer, form, choice, number)
        for number, option in enumerate(plan.values())
        for layer, form in option.forms.items()
    }
    probe = editor.replace(forms).compiled()
    errors = {}
    for number, site in enumerate(plan):
        say(f"Measuring sensitivity: {number + 1} of {len(plan)}")
        results = outputs_of(probe, ({**sample, choice: np.array(number, np.int64)} for sample in samples))
        errors[site] = min(judge(results, references).error, 1) ** 2
    return errors


def _switched(layer: Layer, form: Form, choice: str, number: int, editor: Editor) -> str:
    is_chosen = editor.shared("Equal", choice, editor.constant(np.int64(number), "site", number))
    return editor.node("Where", is_chosen, form(editor), editor.like(layer.node, *layer.node.input))
