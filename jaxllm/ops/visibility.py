"""The attention mask of a forest."""

from jaxtyping import Array, Bool, Int

from jaxllm.batch import Forest

# Kernels give this name to the results that their backward pass needs.
ATTENTION_RESULTS = "attention"


def visible(
    forest: Forest, queries: Int[Array, " i"], keys: Int[Array, " j"], window: int | None
) -> Bool[Array, "i j"]:
    """A token sees itself and its ancestors, at most `window` in all."""
    mask = (keys <= queries[:, None]) & (queries[:, None] < forest.ends[keys])
    if window is not None:
        mask &= forest.positions[queries][:, None] - forest.positions[keys] < window
    return mask
