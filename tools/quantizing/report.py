"""What quantizing did, as the command shows it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ...compiler.frontend.ordering import describe
from .forms import Mode
from .judging import Verdict
from .layers import FloatLayer, Layer
from .network import Network
from .samples import Samples


@dataclass(frozen=True)
class Result:
    """Without kept samples there is no `verdict`, and there are no `seconds` (before and after)."""

    source: Network
    network: Network
    samples: Samples
    modes: Mapping[Layer, Mode]
    float_layers: Sequence[FloatLayer]
    max_error: float | None
    verdict: Verdict | None = None
    seconds: Sequence[float] | None = None

    def report(self) -> dict[str, Any]:
        verdict = self.verdict
        return {
            "samples": {"calibration": len(self.samples.calibration), "kept": len(self.samples.kept)},
            "max_error": self.max_error,
            "error": verdict.error if verdict and verdict.errors else None,
            "errors": verdict.errors if verdict else {},
            "decisions": [asdict(changed) for changed in verdict.decisions] if verdict else [],
            "bytes": {"before": self.source.size(), "after": self.network.size()},
            "seconds": dict(zip(("before", "after"), self.seconds, strict=True)) if self.seconds else None,
            "quantized": [{"layer": describe(layer.node), "mode": mode.value} for layer, mode in self.modes.items()],
            "float": [{"layer": layer.name, "reason": layer.reason} for layer in self.float_layers],
        }
