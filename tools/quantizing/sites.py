"""Layers that read one tensor, as the query, key and value of an attention do, and so are quantized together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from .layers import Layer
from .network import Network
from .samples import Feeds
from .stages import observe
from .statistics import Moments, Ranges, input_of

Progress = Callable[[str], None]
_LEAST_STAGE_BYTES = 128 << 20
_STAGES = 4


@dataclass(eq=False)
class Site:
    """A table is a site by itself. Only products of the main graph have statistics, and only after `calibrated`."""

    layers: list[Layer]
    ranges: Ranges | None = None
    moments: dict[Layer, Moments] = field(default_factory=dict)

    @property
    def first(self) -> Layer:
        return self.layers[0]


def find_sites(layers: Sequence[Layer]) -> list[Site]:
    sites: dict[object, Site] = {}
    for layer in layers:
        key = layer if layer.is_table else (layer.graph, layer.node.input[0], layer.is_conv, layer.groups)
        sites.setdefault(key, Site([])).layers.append(layer)
    return list(sites.values())


def calibrated(network: Network, sites: Sequence[Site], samples: Sequence[Feeds], say: Progress) -> Iterator[Site]:
    """A copy of each site, with its statistics if the samples give it any. They are made a few sites at a time."""
    seen = [site for site in sites if samples and site.first.graph == 0 and not site.first.is_table]
    runs = _runs(seen, max(network.size() // _STAGES, _LEAST_STAGE_BYTES))
    stages = observe(network, [[layer for site in run for layer in site.layers] for run in runs], samples)
    for number, (run, tensors) in enumerate(zip(runs, stages, strict=True), 1):
        fresh = [_blank(site, len(samples)) for site in run]
        for count, values in enumerate(tensors, 1):
            say(f"Calibrating part {number} of {len(runs)}: sample {count} of {len(samples)}")
            for site in fresh:
                _record(site, values)
        while fresh:
            site = fresh.pop(0)
            yield site if site.ranges and site.ranges.count else Site(site.layers)
    yield from (site for site in sites if site not in seen)


def _runs(sites: Sequence[Site], most_bytes: int) -> list[list[Site]]:
    runs: list[list[Site]] = []
    room = 0
    for site in sites:
        depth = max(layer.weights.shape[0] for layer in site.layers)
        size = 4 * depth * (depth + sum(layer.weights.shape[1] for layer in site.layers))
        if size > room:
            runs.append([])
            room = most_bytes
        runs[-1].append(site)
        room -= size
    return runs


def _blank(site: Site, samples: int) -> Site:
    """Layers with the same window share their moments. Grouped convolutions have too few terms to gain by any."""
    if site.first.groups > 1:
        return Site(site.layers, Ranges(samples))
    windows = {
        layer: (layer.kernel if layer.is_conv else (), *layer.attribute("dilations", ())) for layer in site.layers
    }
    examples = {window: layer for layer, window in windows.items()}
    moments = {window: Moments(layer, samples) for window, layer in examples.items()}
    return Site(site.layers, Ranges(samples), {layer: moments[window] for layer, window in windows.items()})


def _record(site: Site, values: Feeds) -> None:
    x = input_of(site.first, values[site.first.node.input[0]])
    for statistic in (site.ranges, *set(site.moments.values())):
        assert statistic
        statistic.add(x)
