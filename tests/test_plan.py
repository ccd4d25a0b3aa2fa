"""The planner, on published models' shapes. benchmarks/compile_check.py compares it with XLA."""

import json

import jax
import pytest

from benchmarks.shapes import CONFIGS
from jaxllm import plan
from jaxllm.errors import UserError
from jaxllm.parallel import mesh
from jaxllm.training.step import Programs

GIB = 2**30


@pytest.fixture
def planned(tmp_path, capsys):
    """Its model folders have config.json and nothing else, and there is no data."""

    def run(recipe, model, devices, *changes, text=False):
        for name, config in CONFIGS.items():
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "config.json").write_text(json.dumps(config))
        chosen = [f"model.path={tmp_path / model}", *changes]
        chosen += [f"teacher.path={tmp_path}/qwen2.5-14b"] * recipe.startswith("distill")
        flags = [f"--config={recipe}", f"--devices={devices}", *(f"--config.{x}" for x in chosen)]
        plan.main(flags + ["--json"] * (not text))
        output = capsys.readouterr().out
        return output if text else json.loads(output)

    return run


@pytest.mark.parametrize(
    ("recipe", "model", "devices"),
    [
        ("distill:qwen2.5-7b", "qwen2.5-7b", "8xH100"),
        ("dpo:mathstral-7b", "mathstral-7b", "8xH100"),
        ("qlora:llama2-70b", "llama2-70b", "4xH100"),
        ("layerskip:llama3.2-1b", "llama3.2-1b", "128xH100"),
        ("sft:amd-olmo-1b", "olmo-1b", "16xv6e"),
    ],
)
def test_every_preset_fits_its_devices(planned, recipe, model, devices):
    found = planned(recipe, model, devices)
    assert found["fits"] and not found["advice"]
    assert found["peak_bytes"] == pytest.approx(sum(found["memory"].values()), abs=10)
    assert mesh.size(found["mesh"], mesh.AXES) == int(devices.split("x")[0])


def test_the_parts_follow_from_the_parameter_count(planned):
    parameters = 7_615_616_512  # as published for Qwen2.5 7B
    found = planned("sft", "qwen2.5-7b", "8xH100", "mesh.fsdp=8")
    assert found["checkpoint_bytes"] == 12 * parameters
    assert found["memory"]["optimizer"] == pytest.approx(8 * parameters / 8, rel=1e-3)
    offloaded = planned("sft", "qwen2.5-7b", "8xH100", "mesh.fsdp=8", "optimizer.offload=true")
    assert (offloaded["memory"]["optimizer"], offloaded["host_bytes"]) == (
        0,
        found["memory"]["optimizer"],
    )
    adapters = planned("qlora:llama2-70b", "llama2-70b", "1xH100")
    assert adapters["checkpoint_bytes"] == 12 * 828_375_040


@pytest.mark.parametrize(
    ("recipe", "model", "devices", "changes"),
    [
        ("sft", "qwen2.5-7b", "1xA100-40GB", ()),
        ("sft", "llama2-70b", "1xH100", ()),
        ("dpo", "qwen2.5-14b", "1xRTX4090", ()),
        ("distill", "qwen2.5-1.5b", "1xL40S", ("distill.top_k=0",)),
        ("qlora", "llama3.1-8b", "2xL4", ("data.max_length=65536",)),
        ("distill", "qwen2.5-1.5b", "1xL40S", ("train.frozen=inline", "model.recompute=none")),
    ],
)
def test_all_advice_makes_the_job_fit(planned, recipe, model, devices, changes):
    found = planned(recipe, model, devices, *changes)
    assert not found["fits"] and len(found["advice"]) > 1
    for way in found["advice"]:
        more = way.endswith("devices")
        where = f"{way.split()[0]}x{devices.partition('x')[2]}" if more else devices
        assert planned(recipe, model, where, *changes, *([] if more else way.split()))["fits"], way
    assert found["advice"][0] in planned(recipe, model, devices, *changes, text=True)


def test_fsdp_stays_inside_a_node_and_less_memory_recomputes_more(planned):
    found = planned("sft", "qwen2.5-7b", "64xH100", "train.batch_size=512")
    assert 1 < found["mesh"]["fsdp"] <= 8
    long = "data.max_length=16384"
    policies = [
        planned("qlora", "llama3.1-8b", f"1xH100-{n}GB", long)["recompute"] for n in (141, 40, 20)
    ]
    assert policies == ["none", "matmuls", "all"]


def test_unknown_hardware_lists_the_known(planned):
    with pytest.raises(SystemExit, match=r"such as 8xH100.* v6e"):
        planned("sft", "tiny", "8xH900")


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ((0, 0, 2), [(4, 1), (2, 2), (1, 4)]),
        ((0, 0, 1), [(8, 1), (4, 2), (2, 4)]),
        ((2, 0, 1), [(2, 4)]),
        ((1, 2, 1), [(4, 2)]),
    ],
)
def test_spare_devices_go_to_fsdp_as_far_as_the_width_allows(asked, expected):
    sizes = dict(zip(("data", "fsdp", "tensor"), asked, strict=True)) | {
        "context": 1,
        "pipeline": 1,
    }
    found = mesh.candidates(8, sizes, {"the width": ("width", 12)})
    assert [(x["data"], x["fsdp"]) for x in found] == expected


def test_train_refuses_what_cannot_fit_and_advises_after_running_out(work, monkeypatch):
    job = work.job()
    job.hardware = job.hardware._replace(memory=100_000)
    with pytest.raises(UserError, match="The weights and the optimizer's state need"):
        job.train()

    def out_of_memory(*_, **__):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(Programs, "compile", out_of_memory)
    with pytest.raises(UserError, match=r"ran out of memory(.|\n)*model.recompute=\w+ train.row_"):
        work.train()
