"""Writes the reference values that the tests read, using PyTorch and transformers alone.

    make reference

It imports nothing from jaxllm: the models are transformers', and the losses are written from
their formulas, on one unpadded sequence at a time.
"""

import itertools
import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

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


def train(model, loss_of, examples):
    """Three updates in file order. The held-out loss is on the next ten examples."""
    o = OPTIMIZER
    adamw = torch.optim.AdamW(
        model.parameters(), o["learning_rate"], (o["b1"], o["b2"]), o["eps"], o["weight_decay"]
    )
    losses, norms = [], []
    for start in range(0, BATCH * UPDATES, BATCH):
        loss = loss_of(examples[start : start + BATCH])
        adamw.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        adamw.step()
    held_out = loss_of(examples[BATCH * UPDATES :][:10]).item()
    return {"loss": losses, "grad_norm": norms, "eval_loss": held_out}


def distill(student_name, teacher_name, changes):
    student, teacher, settings = load(student_name), load(teacher_name), DISTILL | changes
    tokenizer = tokenizer_of(student)
    examples = [encode(tokenizer, row) for row in ROWS]
    results = train(
        student, lambda batch: distill_loss(student, teacher, batch, settings), examples
    )
    named = itertools.chain(
        (("distill." + key, value) for key, value in settings.items()),
        (("optimizer." + key, value) for key, value in OPTIMIZER.items()),
    )
    return {"model": student_name, "teacher": teacher_name, "settings": dict(named)} | results


def main():
    shutil.rmtree(DATA, ignore_errors=True)
    write_tokenizer()
    for seed, (name, config) in enumerate(MODELS.items()):
        torch.manual_seed(seed)
        write_model(name, BASE | config)
    results = {
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "distill": {name: distill(*run) for name, run in RUNS.items()},
    }
    (DATA / "training.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
