"""The configs of the accuracy benchmarks, and the ablations of the blend."""

from dataclasses import replace

import jaxnb
from jaxnb.learners import Weighted

BLEND = jaxnb.blend()
FIRST, ROTATED, MIXTURE = BLEND.families
CONFIGS = {
    "additive()": jaxnb.additive(),
    "blend()": BLEND,
    "blend(trees=True)": jaxnb.blend(trees=True),
}
ABLATED_FAMILIES = {
    "weighted at every length": (replace(FIRST, learner=Weighted()), ROTATED, MIXTURE),
    "without rotated": (FIRST, MIXTURE),
    "without mixture": (FIRST, ROTATED),
}
ABLATIONS = {name: replace(BLEND, families=families) for name, families in ABLATED_FAMILIES.items()}
