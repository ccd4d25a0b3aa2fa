"""A config picks its objective by having that objective's section. Without any, it is SFT."""

from jaxllm.objectives.base import Objective
from jaxllm.objectives.distill import Distill
from jaxllm.objectives.dpo import Dpo
from jaxllm.objectives.layerskip import LayerSkip

OBJECTIVES: dict[str, type[Objective]] = {"distill": Distill, "dpo": Dpo, "layerskip": LayerSkip}
