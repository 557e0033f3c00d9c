"""The checkpoint of a live run: where it stands, its agent, and its best policy so far."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nextbest.features.encoder import Encoder
from nextbest.live.scales import RewardScale
from nextbest.live.trials import Trial
from nextbest.live.walk import Trail
from nextbest.policies.manifest import Manifest
from nextbest.runs.checkpoints import Arrays, opened_checkpoint, save_checkpoint
from nextbest.runs.loading import assemble

AGENT, BEST = "['agent']", "['best']"  # how the names of their arrays start


class Saved(NamedTuple):
    trail: Trail
    encoder: Encoder
    scale: RewardScale
    agent: Arrays
    evaluated: int  # the step of the last trial
    best: Trial | None


def save(path: Path, saved: Saved) -> None:
    arrays = {f"{AGENT}[{name!r}]": array for name, array in saved.agent.items()}
    note: dict[str, Any] = {
        "trail": asdict(saved.trail),
        "encoder": saved.encoder.model_dump(mode="json"),
        "scale": saved.scale._asdict(),
        "evaluated": saved.evaluated,
        "shapes": {name: np.shape(array) for name, array in saved.agent.items()},
    }
    if best := saved.best:
        arrays[BEST] = np.frombuffer(best.policy.model, np.uint8)
        manifest = best.policy.manifest.model_dump(mode="json")
        note["best"] = {"step": best.step, "score": best.score, "manifest": manifest}
    save_checkpoint(path, arrays, note)


def load(path: Path) -> Saved:
    with opened_checkpoint(path) as (arrays, note):
        agent = {name: arrays[f"{AGENT}[{name!r}]"] for name in note["shapes"]}
        if best := note.get("best"):
            policy = assemble(Manifest.model_validate(best["manifest"]), arrays[BEST].tobytes())
            best = Trial(policy, best["step"], best["score"])
        encoder, scale = Encoder.model_validate(note["encoder"]), RewardScale(**note["scale"])
        return Saved(Trail(**note["trail"]), encoder, scale, agent, note["evaluated"], best)
