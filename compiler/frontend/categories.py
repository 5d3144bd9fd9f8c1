"""The categories that a model knows for an input, so that a tool can point out any other."""

from __future__ import annotations

from collections import defaultdict

import onnx

_LISTS = {"cats_strings", "cats_int64s", "keys_strings", "keys_int64s", "classes_strings"}
_ENCODERS = {"OneHotEncoder", "LabelEncoder", "CategoryMapper"}
# What exporters put between a column and its encoder.
_CARRIERS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Gather", "Slice", "Split", "Where"}
_CARRIERS |= {"ArrayFeatureExtractor", "Cast"}
# A vocabulary would slow every load.
_MOST_CATEGORIES = 2000


def categories_by_input(graph: onnx.GraphProto) -> dict[str, list[str]]:
    """As text, for each input that nothing but encoders reads. One of several columns has those of them all."""
    if not any(node.op_type in _ENCODERS for node in graph.node):
        return {}
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    found = {str(value.name): _categories(value.name, readers) for value in graph.input}
    return {name: sorted(known) for name, known in found.items() if 0 < len(known) <= _MOST_CATEGORIES}


def _categories(name: str, readers: dict[str, list[onnx.NodeProto]]) -> set[str]:
    known: set[str] = set()
    waiting = [name]
    seen = {name}
    while waiting:
        tensor = waiting.pop()
        for node in readers.get(tensor, ()):
            is_carried = node.op_type in ("Concat", "Where") or node.input[0] == tensor
            if node.op_type in _ENCODERS and (listed := _listed(node)):
                known |= listed
            elif node.op_type in _CARRIERS and is_carried:
                waiting += set(node.output) - seen
                seen.update(node.output)
            elif node.op_type != "Shape":
                return set()
    return known


def _listed(encoder: onnx.NodeProto) -> set[str]:
    lists = [attribute for attribute in encoder.attribute if attribute.name in _LISTS]
    texts = {text.decode(errors="replace") for attribute in lists for text in attribute.strings}
    return texts | {str(number) for attribute in lists for number in attribute.ints}
