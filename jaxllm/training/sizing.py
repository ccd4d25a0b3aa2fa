"""Chooses the mesh, the row length and the recomputation, and says what would make a job fit."""

import bisect
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator

from jaxllm.batch import round_up
from jaxllm.errors import UserError
from jaxllm.model.architecture import Lora
from jaxllm.model.decoder import RECOMPUTE
from jaxllm.model.nf4 import Nf4
from jaxllm.parallel import mesh as meshes
from jaxllm.parallel.mesh import CONTEXT, FSDP, PIPELINE, REPLICAS, TENSOR, Sizes
from jaxllm.parallel.runtime import PLATFORMS, row_multiple
from jaxllm.training import memory, timing
from jaxllm.training.request import Layout, Request

USABLE = 0.92  # of the memory; the rest covers the estimate's error and kernels' workspaces
# Speed may claim this share. Nearer the limit, XLA stops overlapping transfers with computing.
_COMFORTABLE = 0.78
_MOST_WAYS = 6

type Change = Callable[[Request], Request]


def peak_bytes(request: Request, layout: Layout) -> float:
    return sum(memory.parts(request, layout).values())


def fits(request: Request, layout: Layout, share: float = USABLE) -> bool:
    spills = memory.offloaded(request, layout) > USABLE * request.hardware.host
    return not spills and peak_bytes(request, layout) <= share * request.hardware.memory


def _on(request: Request, mesh: Sizes) -> Iterator[Layout]:
    """For each policy, the longest row that is of use and leaves room, or else the shortest."""
    wishes, work = request.wishes, request.work
    step = row_multiple(request.hardware.platform, mesh)
    least = round_up(work.example, step)
    share = round_up(work.tokens / meshes.size(mesh, (*REPLICAS, PIPELINE)), least)
    most = min(share, PLATFORMS[request.hardware.platform].row_tokens * mesh[CONTEXT])
    most = max(least, (wishes.row_tokens or most) // step * step)
    lengths = [most] if wishes.row_tokens else [*range(least, most, least), most]
    for policy in RECOMPUTE if wishes.recompute == "auto" else [wishes.recompute]:

        def too_long(tokens: int, policy: str = policy) -> bool:
            return not fits(request, Layout(mesh, policy, tokens), _COMFORTABLE)

        count = bisect.bisect_left(lengths, True, key=too_long)
        yield Layout(mesh, policy, lengths[max(count - 1, 0)])


def lay_out(request: Request) -> Layout:
    """The fastest layout that fits, or else the smallest."""
    models, asked = request.models, request.wishes.mesh
    dimensions = models.trained.split_dimensions("model")
    dimensions |= models.frozen.split_dimensions("teacher") if models.frozen else {}
    if asked[PIPELINE] > (layers := min(arch.layers for arch in models.all)):
        raise UserError(f"mesh.pipeline={asked[PIPELINE]} is more than the {layers} layers.")
    options = meshes.candidates(request.devices, asked, dimensions)
    layouts = [layout for mesh in options for layout in _on(request, mesh)]

    def cost(layout: Layout) -> float:
        """The estimate is rough, so sharding more, or filling the memory, has to gain something."""
        doubt = layout.mesh[FSDP] ** 0.02 * (1 if fits(request, layout, _COMFORTABLE) else 1.25)
        # FSDP between nodes puts every layer at the mercy of the network.
        span = meshes.size(layout.mesh, (FSDP, CONTEXT, TENSOR))
        doubt *= 1.1 if span > request.hardware.node > 1 else 1
        return doubt * sum(timing.seconds(request, layout).values())

    if fitting := [layout for layout in layouts if fits(request, layout)]:
        return min(fitting, key=cost)
    return min(layouts, key=lambda x: peak_bytes(request, x) + memory.offloaded(request, x))


def _wish(**changes: object) -> Change:
    return lambda r: r._replace(wishes=r.wishes._replace(**changes))  # type: ignore[arg-type]


def _axis(axis: str, size: int) -> Change:
    return lambda r: _wish(mesh={**r.wishes.mesh, axis: size})(r)


def _arch(role: str, **changes: object) -> Change:
    def change(request: Request) -> Request:
        arch = dataclasses.replace(getattr(request.models, role), **changes)
        roles = ("trained", "frozen") if request.models.reference else (role,)
        return request._replace(models=request.models._replace(**dict.fromkeys(roles, arch)))

    return change


def _changes(request: Request) -> Iterator[list[tuple[str, Change]]]:
    """For each setting that may save memory, its values from the mildest on."""
    models, wishes, work = request[:3]
    arch = models.trained
    if wishes.row_tokens:
        yield [("train.row_tokens=0", _wish(row_tokens=0))]
    if wishes.recompute != "auto":
        yield [("model.recompute=auto", _wish(recompute="auto"))]
    if models.cacheable and not models.cached:
        yield [("train.frozen=cache", lambda r: r._replace(models=r.models._replace(cached=True)))]
    for axis in (axis for axis in REPLICAS if wishes.mesh[axis]):
        yield [(f"mesh.{axis}=0", _axis(axis, 0))]
    yield [("optimizer.offload=true", _wish(offload_optimizer=True))]
    yield [("model.offload=true", _wish(offload_activations=True))]
    for axis in (TENSOR, CONTEXT):
        yield [(f"mesh.{axis}={n}", _axis(axis, n)) for n in (2, 4, 8) if n > wishes.mesh[axis]]
    if models.frozen and not (models.frozen.nf4 or models.reference):
        yield [("teacher.quantize=nf4", _arch("frozen", nf4=Nf4()))]
    lora = arch.lora or Lora(16, 16, tuple(arch.matrices))
    rank = "" if arch.lora else "lora.rank=16 "
    yield [
        (rank.strip(), _arch("trained", lora=lora)),
        (f"{rank}model.quantize=nf4", _arch("trained", lora=lora, nf4=arch.nf4 or Nf4())),
    ]

    def shorter(length: int) -> Change:
        sizes = {"example": work.example * length // work.longest, "longest": length}
        return lambda r: r._replace(work=work._replace(**sizes))

    lengths = (2**n for n in range((work.longest - 1).bit_length() - 1, 7, -1))
    yield [(f"data.max_length={length}", shorter(length)) for length in lengths]


def _helps(request: Request, changes: tuple[tuple[str, Change], ...]) -> bool:
    for _, change in changes:
        request = change(request)
    with contextlib.suppress(UserError):  # such as a mesh that does not divide the model
        return fits(request, lay_out(request))
    return False


def advice(request: Request) -> list[str]:
    """Ways to make a request fit that does not: one setting if any will do, or else two."""
    settings = list(_changes(request))
    found: list[str] = []
    for count in (1, 2):
        for group in itertools.combinations(settings, count):
            ways = (way for way in itertools.product(*group) if _helps(request, way))
            if len(found) < _MOST_WAYS and (way := next(ways, None)):
                found.append(" ".join(name for name, _ in way))
        if found:
            break
    more = (request.devices * 2**n for n in range(1, 8))
    enough = (n for n in more if _helps(request._replace(devices=n), ()))
    return found + [f"{count} devices" for count in itertools.islice(enough, 1)]


def advised(ways: list[str]) -> str:
    listed = "".join(f"\n  {way}" for way in ways)
    return f"Each of these would make it fit:{listed}" if ways else "Use a smaller model."


def after_running_out(request: Request, layout: Layout) -> str:
    """The estimate was too low, so this asks what would fit in a fifth less than it."""
    room = min(request.hardware.memory, 0.8 * peak_bytes(request, layout) / USABLE)
    less = request._replace(hardware=request.hardware._replace(memory=room))
    if fits(less, smaller := lay_out(less)):
        return (
            f"Set model.recompute={smaller.recompute} train.row_tokens={smaller.row_tokens} "
            f"mesh.fsdp={smaller.mesh[FSDP]}; the same run_dir resumes."
        )
    return advised(advice(less))
