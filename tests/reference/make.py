"""Writes the reference values that the tests read, using PyTorch, transformers and TRL alone.

    make reference

It imports nothing from jaxllm: the models are transformers', and the losses are written from
their formulas, on one unpadded sequence at a time.
"""

import itertools
import json
import shutil
import tempfile
import zlib
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
import trl
import yaml
from datasets import Dataset
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn.functional import logsigmoid
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl.experimental.cpo import CPOTrainer
from trl.experimental.orpo import ORPOTrainer

DATA = Path(__file__).parent / "data"
SAMPLE = Path(__file__).parents[2] / "jaxllm/samples/math_train.jsonl"
ROWS = [json.loads(line) for line in SAMPLE.read_text().splitlines()]

TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou solve problems step by step."
    "<|im_end|>\n{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BASE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,  # transformers would drop that token's gradient, wherever it occurs
    "tie_word_embeddings": False,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
# In the older spelling of RoPE, which most published models have.
MODELS = {
    "llama2": {"model_type": "llama", "num_key_value_heads": 4, "rms_norm_eps": 1e-5},
    "llama3": {
        "model_type": "llama",
        "rope_theta": 1000.0,
        "rope_scaling": LLAMA3_ROPE,
        "tie_word_embeddings": True,
    },
    "llama_biased": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 16,
        "rope_scaling": {"type": "linear", "factor": 4.0},
    },
    "mistral": {"model_type": "mistral", "sliding_window": 24},
    "qwen2": {
        "model_type": "qwen2",
        "hidden_size": 48,
        "num_hidden_layers": 3,
        "vocab_size": 544,
        "rope_theta": 1e6,
        "sliding_window": 8,
        "use_sliding_window": False,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "olmo": {"model_type": "olmo", "tie_word_embeddings": True, "clip_qkv": 2.0},
    "qwen2_long": {
        "model_type": "qwen2",
        "sliding_window": 16,
        "use_sliding_window": True,
        "max_window_layers": 1,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
    },
}

BATCH, UPDATES = 6, 3
OPTIMIZER = {"learning_rate": 3e-3, "b1": 0.8, "b2": 0.95, "eps": 1e-6, "weight_decay": 0.1}
DISTILL = {
    "top_k": 16,
    "weight": 0.85,
    "divergence": "forward_kl",
    "temperature": 1.0,
    "teacher_temperature": 1.0,
    "on_prompt": False,
}
# Student, teacher and what differs from DISTILL. The teacher's head is wider, but in the last two.
RUNS = {
    "forward_kl": ("llama3", "qwen2", {}),
    "reverse_kl": ("mistral", "qwen2", {"divergence": "reverse_kl", "temperature": 2.0}),
    "skewed_forward_kl": ("llama_biased", "qwen2", {"divergence": "skewed_forward_kl"}),
    "skewed_reverse_kl": (
        "qwen2_long",
        "qwen2",
        {"divergence": "skewed_reverse_kl", "teacher_temperature": 0.7, "on_prompt": True},
    ),
    "js_divergence": ("qwen2", "llama2", {"divergence": "js_divergence", "weight": 0.5}),
    "adaptive_kl": ("qwen2", "llama3", {"divergence": "adaptive_kl", "top_k": 0}),
}
DPO = {
    "loss": "sigmoid",
    "beta": 0.3,
    "sft_weight": 0.0,
    "label_smoothing": 0.0,
    "simpo_margin": 0.4,
}
DPO_RUNS = {
    "sigmoid": ("llama3", {"sft_weight": 0.2}),
    "smoothed": ("qwen3", {"label_smoothing": 0.1}),
    "hinge": ("llama3", {"loss": "hinge"}),
    "ipo": ("llama3", {"loss": "ipo"}),
    "simpo": ("llama3", {"loss": "simpo", "beta": 2.0}),
    "orpo": ("llama3", {"loss": "orpo"}),
}


def write_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    tokenizer.train_from_iterator((text for row in ROWS for text in row.values()), trainer)
    folder = DATA / "tokenizer"
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|endoftext|>",
        "pad_token": "<|endoftext|>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))


def load(name):
    return AutoModelForCausalLM.from_pretrained(
        DATA / name, dtype=torch.float32, attn_implementation="eager"
    )


def tokenizer_of(model):
    """As if it lay in the model's folder: the model's type can change how text is split."""
    return AutoTokenizer.from_pretrained(DATA / "tokenizer", config=model.config)


def write_model(name, config):
    """Random weights, large enough that attention is sharp, and the logits that they give."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
    weights = {
        key: (0.2 * torch.randn_like(value) + ("norm" in key)).bfloat16()
        for key, value in model.named_parameters()
    }
    folder = DATA / name
    folder.mkdir()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    ids, at = torch.randint(500, (300,)), torch.tensor([0, 1, 9, 30, 64, 150, 298, 299])
    with torch.no_grad():
        logits = load(name)(ids[None]).logits[0, at]
    save_file({"ids": ids.int(), "at": at.int(), "logits": logits}, DATA / f"{name}.logits")


def write_pickled(name):
    """Its weights in two shards, as transformers 4 saved them without safetensors."""
    (folder := DATA / f"{name}_pickled").mkdir()
    weights = load(name).bfloat16().state_dict()
    files = {key: f"pytorch_model-0000{1 + ('mlp' in key)}-of-00002.bin" for key in weights}
    for file in set(files.values()):
        torch.save({key: x for key, x in weights.items() if files[key] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def encode(tokenizer, row):
    """Token ids up to the answer's <|im_end|>, and the length of the prompt."""
    turns = [
        {"role": "user", "content": row["question"]},
        {"role": "assistant", "content": row["answer"]},
    ]
    prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
    return torch.tensor(tokenizer.apply_chat_template(turns)["input_ids"][:-1]), len(prompt)


def kl(a, b):
    return (a * (a.log() - b.log())).sum(-1)


def divergence(name, p, q):
    if name == "js_divergence":
        log_m = ((p + q) / 2 + 1e-9).log()
        return sum((x * ((x + 1e-9).log() - log_m)).sum(-1) for x in (p, q)) / 2
    if name == "adaptive_kl":
        rising, order = p.sort(-1)
        gaps = (p - q).abs().gather(-1, order).detach()
        tail = (gaps * (rising.cumsum(-1) <= 0.5)).sum(-1)
        head = gaps.sum(-1) - tail
        return (head * kl(p, q) + tail * kl(q, p)) / (head + tail)
    return {
        "forward_kl": kl(p, q),
        "reverse_kl": kl(q, p),
        "skewed_forward_kl": kl(p, 0.1 * p + 0.9 * q),
        "skewed_reverse_kl": kl(q, 0.9 * p + 0.1 * q),
    }[name]


def distill_loss(student, teacher, batch, settings):
    cross_entropies, distances = [], []
    for ids, prompt in batch:
        first = 0 if settings["on_prompt"] else prompt - 1
        s = student(ids[None]).logits[0, first:-1]
        t = teacher(ids[None]).logits[0, first:-1].detach()
        cross_entropies.append(-s.log_softmax(-1).gather(-1, ids[first + 1 :, None]))
        width = min(s.shape[-1], t.shape[-1])
        t, top = t[:, :width].topk(settings["top_k"] or width)
        p = (t / settings["temperature"] / settings["teacher_temperature"]).softmax(-1)
        q = (s.gather(-1, top) / settings["temperature"]).softmax(-1)
        distances.append(divergence(settings["divergence"], p, q))
    weight = settings["weight"]
    return (1 - weight) * torch.cat(cross_entropies).mean() + weight * torch.cat(distances).mean()


def adamw(groups):
    o = OPTIMIZER
    return torch.optim.AdamW(
        groups, o["learning_rate"], (o["b1"], o["b2"]), o["eps"], o["weight_decay"]
    )


def train(model, loss_of, examples, optimizer=None):
    """Three updates in file order. The held-out loss is on the next ten examples."""
    optimizer = optimizer or adamw(model.parameters())
    losses, norms = [], []
    for start in range(0, BATCH * UPDATES, BATCH):
        loss = loss_of(examples[start : start + BATCH])
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
    held_out = loss_of(examples[BATCH * UPDATES :][:10]).item()
    return {"loss": losses, "grad_norm": norms, "eval_loss": held_out}


def named(**sections):
    sections = {"optimizer": OPTIMIZER} | sections
    return {f"{name}.{key}": x for name, section in sections.items() for key, x in section.items()}


def examples_for(model):
    return list(map(partial(encode, tokenizer_of(model)), ROWS))


def distill(student_name, teacher_name, changes):
    student, teacher, settings = load(student_name), load(teacher_name), DISTILL | changes
    results = train(
        student, partial(distill_loss, student, teacher, settings=settings), examples_for(student)
    )
    return {
        "model": student_name,
        "teacher": teacher_name,
        "settings": named(distill=settings),
    } | results


def log_probs(model, example):
    ids, prompt = example
    logits = model(ids[None]).logits[0, prompt - 1 : -1]
    return logits.log_softmax(-1).gather(-1, ids[prompt:, None])[:, 0]


def sft_loss(model, batch):
    return -torch.cat([log_probs(model, example) for example in batch]).mean()


def sft(name, decay_all):
    model = load(name)
    spared = [
        p for n, p in model.named_parameters() if not decay_all and (p.ndim == 1 or "embed" in n)
    ]
    others = [p for p in model.parameters() if not any(p is other for other in spared)]
    optimizer = adamw([{"params": others}, {"params": spared, "weight_decay": 0.0}])
    results = train(model, partial(sft_loss, model), examples_for(model), optimizer)
    return {"model": name, "settings": named() | {"optimizer.decay_all": decay_all}} | results


def in_olmo_layout(tensors):
    result = {"transformer.wte.weight": tensors["model.embed_tokens.weight"]}
    fused = {
        "att_proj": ("self_attn.q", "self_attn.k", "self_attn.v"),
        "attn_out": ("self_attn.o",),
        "ff_proj": ("mlp.up", "mlp.gate"),
        "ff_out": ("mlp.down",),
    }
    for layer in range(BASE["num_hidden_layers"]):
        for name, parts in fused.items():
            matrices = [tensors[f"model.layers.{layer}.{part}_proj.weight"] for part in parts]
            result[f"transformer.blocks.{layer}.{name}.weight"] = torch.cat(matrices)
    return {name: tensor.detach().clone() for name, tensor in result.items()}


def sft_from_olmo_checkpoint():
    """Trains, saves as OLMo's trainer does, and trains on with the same Adam state."""
    model = load("olmo")
    optimizer, examples = adamw(model.parameters()), examples_for(model)
    train(model, partial(sft_loss, model), examples[40:], optimizer)
    folder = DATA / "olmo_original"
    folder.mkdir()
    parameters = dict(model.named_parameters())
    torch.save(in_olmo_layout(parameters), folder / "model.pt")
    first, second = (
        in_olmo_layout({name: optimizer.state[p][moment] for name, p in parameters.items()})
        for moment in ("exp_avg", "exp_avg_sq")
    )
    step = torch.tensor(float(UPDATES))
    state = {
        name: {"step": step, "exp_avg": first[name], "exp_avg_sq": second[name]} for name in first
    }
    torch.save({"state": state, "param_groups": [{"params": list(state)}]}, folder / "optim.pt")
    sizes = {"d_model": 32, "n_heads": 4, "n_kv_heads": 2, "n_layers": 2, "mlp_ratio": 3}
    kinds = {"rope": True, "include_bias": False, "layer_norm_with_affine": False, "clip_qkv": 2.0}
    tokens = {"vocab_size": 500, "embedding_size": 512, "eos_token_id": 0, "pad_token_id": 1}
    (folder / "config.yaml").write_text(yaml.safe_dump({"model": sizes | kinds | tokens}))
    results = train(model, partial(sft_loss, model), examples, optimizer)
    return {"model": folder.name, "settings": named() | {"optimizer.state": "carry"}} | results


def scores(model, pairs):
    """Summed log-probabilities and lengths, as [pair, side]."""
    each = [[log_probs(model, side) for side in pair] for pair in pairs]
    sums = torch.stack([torch.stack([x.sum() for x in pair]) for pair in each])
    return sums, torch.tensor([[len(x) for x in pair] for pair in each])


def dpo_loss(model, reference, pairs, settings):
    beta, smoothing, kind = settings["beta"], settings["label_smoothing"], settings["loss"]
    sums, lengths = scores(model, pairs)
    ratios, means = sums - scores(reference, pairs)[0].detach(), sums / lengths
    odds = means.exp() / (1 - means.exp())
    lead = beta * (ratios[:, 0] - ratios[:, 1])
    losses = {
        "sigmoid": -(1 - smoothing) * logsigmoid(lead) - smoothing * logsigmoid(-lead),
        "hinge": (1 - lead).relu(),
        "ipo": (-(ratios / lengths).diff()[:, 0] - 1 / (2 * beta)) ** 2,
        "simpo": -logsigmoid(beta * (means[:, 0] - means[:, 1]) - settings["simpo_margin"]),
        "orpo": -beta * logsigmoid((odds[:, 0] / odds[:, 1]).log()),
    }[kind]
    weight = settings["sft_weight"] + (kind == "orpo")
    return losses.mean() - weight * sums[:, 0].sum() / lengths[:, 0].sum()


class TokenisedDPO(trl.DPOTrainer):
    def _prepare_dataset(self, dataset, *_):
        return dataset


@torch.no_grad()
def trl_preference_loss(model, reference, pairs, settings):
    kind = settings["loss"]
    sums, lengths = scores(model, pairs)
    trainer = SimpleNamespace(
        accelerator=SimpleNamespace(device="cpu"),
        beta=settings["beta"],
        loss_type=kind,
        label_smoothing=settings["label_smoothing"],
        simpo_gamma=settings["simpo_margin"],
        alpha=0.0,
    )
    if kind == "orpo":
        return -ORPOTrainer.odds_ratio_loss(trainer, *(sums / lengths).T)[0].mean().item()
    if kind == "simpo" or settings["label_smoothing"]:  # TRL smooths labels in this trainer alone
        values = sums / lengths if kind == "simpo" else sums - scores(reference, pairs)[0]
        return CPOTrainer.cpo_loss(trainer, *values.T)[0].mean().item()
    rows = [
        {"prompt_ids": a[:n].tolist(), "chosen_ids": a[n:].tolist(), "rejected_ids": b[n:].tolist()}
        for (a, n), (b, _) in pairs
    ]
    with tempfile.TemporaryDirectory() as scratch:
        options = trl.DPOConfig(
            scratch, beta=settings["beta"], loss_type=[kind], use_cpu=True, bf16=False
        )
        data, tokenizer = Dataset.from_list(rows), tokenizer_of(model)
        dpo = TokenisedDPO(
            model, reference, options, train_dataset=data, processing_class=tokenizer
        )
        return dpo.compute_loss(dpo.model.eval(), dpo.data_collator(rows)).item()


def pairs_for(model):
    """A question's rejected answer is the next question's answer."""
    tokenizer = tokenizer_of(model)
    return [
        (encode(tokenizer, row), encode(tokenizer, row | {"answer": other["answer"]}))
        for row, other in itertools.pairwise(ROWS[:29])
    ]


def dpo(name, changes):
    model, reference, settings = load(name), load(name), DPO | changes
    pairs = pairs_for(model)
    results = train(model, partial(dpo_loss, model, reference, settings=settings), pairs)
    by_trl = trl_preference_loss(model, reference, pairs[18:], settings)
    return {
        "model": name,
        "settings": named(dpo=settings),
        "eval_preference_loss": by_trl,
    } | results


def main():
    shutil.rmtree(DATA, ignore_errors=True)
    write_tokenizer()
    for name, config in MODELS.items():
        torch.manual_seed(zlib.crc32(name.encode()))
        write_model(name, BASE | config)
    write_pickled("llama3")
    results = {
        "versions": {m.__name__: m.__version__ for m in (torch, transformers, trl)},
        "distill": {name: distill(*run) for name, run in RUNS.items()},
        "sft": {
            "qwen3": sft("qwen3", decay_all=True),
            "partial_decay": sft("llama_biased", decay_all=False),
            "olmo_original": sft_from_olmo_checkpoint(),
        },
        "dpo": {name: dpo(*run) for name, run in DPO_RUNS.items()},
    }
    (DATA / "training.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
