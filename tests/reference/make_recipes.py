"""Reference values for LoRA, NF4, LayerSkip and loss terms, from PEFT, bitsandbytes and PyTorch.

It builds on what make.py wrote, and imports nothing from jaxllm either.
"""

import json
from functools import partial

import bitsandbytes
import make
import peft
import torch
from bitsandbytes import functional
from make import BATCH, DATA, ROWS, examples_for, load, named, sft_loss, train
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

LORA = {"rank": 4, "alpha": 6.0}


def write_codes():
    """A matrix with outliers, an empty block, and a last group of scales that is not full."""
    matrix = (torch.randn(48, 448) * torch.randn(48, 448).exp() / 50).bfloat16()
    matrix[3, 64:192] = 0
    tensors = {"matrix": matrix}
    for block in (64, 128):
        quantise = partial(functional.quantize_4bit, matrix, blocksize=block, quant_type="nf4")
        codes, single = quantise()
        _, double = quantise(compress_statistics=True)
        tensors |= {
            f"{block}.codes": codes,
            f"{block}.scales": single.absmax,
            f"{block}.scale_indices": double.absmax,
            f"{block}.group_scales": double.state2.absmax,
            f"{block}.scale_codes": double.state2.code.clone(),
        }
    save_file(tensors, DATA / "nf4.codes")


def write_quantised(name, double):
    """As transformers saves it, with the values that bitsandbytes decodes beside it."""
    options = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double
    )
    model = AutoModelForCausalLM.from_pretrained(
        DATA / name, dtype=torch.float32, quantization_config=options, device_map="cpu"
    )
    model.save_pretrained(DATA / f"{name}_nf4")
    decoded = {
        key: functional.dequantize_4bit(weight.data, weight.quant_state)
        for key, weight in model.named_parameters()
        if ".1." in key and hasattr(weight, "quant_state")
    }
    save_file(decoded, DATA / f"{name}_nf4.decoded")


def write_adapter(name, targets):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=LORA["rank"],
        lora_alpha=LORA["alpha"],
        target_modules=targets,
        init_lora_weights=False,
    )
    model = peft.get_peft_model(load(name), config)
    model.peft_config["default"].base_model_name_or_path = name
    folder = DATA / f"{name}_adapter"
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    probe = load_file(DATA / f"{name}.logits")
    with torch.no_grad():
        probe["logits"] = model(probe["ids"][None].long()).logits[0, probe["at"]]
    save_file(probe, DATA / f"{name}_adapter.outputs")


def adapted(base):
    folder = DATA / f"{base.removesuffix('_nf4')}_adapter"
    # In training mode, where bitsandbytes does not repack its weights for the processor.
    return peft.PeftModel.from_pretrained(load(base), folder, is_trainable=True).train()


def with_adapter(base, results, **sections):
    adapter = f"{base.removesuffix('_nf4')}_adapter"
    lora = LORA | ({"targets": "v_proj,down_proj"} if base.startswith("llama3") else {})
    return {"model": base, "adapter": adapter, "settings": named(lora=lora, **sections)} | results


def lora_sft(base):
    model = adapted(base)
    return with_adapter(base, train(model, partial(sft_loss, model), examples_for(model)))


def lora_dpo(base):
    model, reference = adapted(base), adapted(base)
    loss = partial(make.dpo_loss, model, reference, settings=make.DPO)
    return with_adapter(base, train(model, loss, make.pairs_for(model)), dpo=make.DPO)


def lora_distill(base, teacher):
    model = adapted(base)
    loss = partial(make.distill_loss, model, load(teacher).train(), settings=make.DISTILL)
    results = train(model, loss, examples_for(model)) | {"teacher": teacher}
    return with_adapter(base, results, distill=make.DISTILL)


def draw(*values):
    """jaxllm's hash, from 0 to 1. Its rates are tested apart; this only repeats its choices."""
    x = values[0]
    for value in values[1:]:
        x = (x + (value + 1) * 0x9E3779B9) % 2**32
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x = (x ^ x >> shift) * factor % 2**32
    return x / 2**32


def exit_losses(model, example, skips):
    """The summed cross-entropy after each layer, through the final norm and the head."""
    (ids, prompt), body = example, model.model
    x = body.embed_tokens(ids[None])
    angles = body.rotary_emb(x, torch.arange(len(ids))[None])
    mask = torch.full((len(ids),) * 2, -torch.inf).triu(1)[None, None]
    losses = []
    for layer, skip in zip(body.layers, skips, strict=True):
        x = x if skip else layer(x, attention_mask=mask, position_embeddings=angles)
        logits = model.lm_head(body.norm(x))[0, prompt - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[prompt:], reduction="sum"))
    return torch.stack(losses)


def layerskip(settings):
    """A whole rotation, and one update more."""
    model = load("deep")
    examples, optimizer, last = examples_for(model), make.adamw(model.parameters()), 4
    s, period = settings["scale"], settings["rotation"]
    weights = [s * n * (n + 1) / 2 for n in range(last)] + [last + s * (last - 1) * last / 2]
    depths = [n / last for n in range(last + 1)]
    depths = [2**x - 1 for x in depths] if settings["curve"] == "exponential" else depths

    def means(batch, step, rate):
        def skips(number):
            return [draw(42, step, 2**31, n, number) < rate * x for n, x in enumerate(depths)]

        total = sum(exit_losses(model, example, skips(n)) for n, example in enumerate(batch))
        return total / sum(len(ids) - prompt for ids, prompt in batch)

    results = {"loss": [], "grad_norm": [], "exits": []}
    for step in range(1, period + 2):
        losses = means(examples[(step - 1) % 3 * BATCH :][:BATCH], step, settings["dropout"])
        active = [n for n in range(last + 1) if n % period == (step - 1) % period or n == last]
        loss = sum(weights[n] * losses[n] for n in active) / sum(weights[n] for n in active)
        optimizer.zero_grad()
        loss.backward()
        results["loss"].append(loss.item())
        results["grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        results["exits"].append({f"loss_exit_{n}": losses[n].item() for n in active})
        optimizer.step()
    held_out = means(examples[18:28], 0, 0).tolist()
    chosen = named(layerskip=settings) | {"train.steps": period + 1}
    evaluation = {"eval_loss": held_out[-1], "eval_exits": held_out}
    return {"model": "deep", "settings": chosen} | results | evaluation


def two_terms(limit=72):
    """LogicLLM's loss, on a file in its format. Some prompts fill the limit, and all texts do."""
    model = load("llama3")
    tokenizer = make.tokenizer_of(model)

    def sentence(text):
        return {"spans": text.split(" "), "ent": {1, 2}}

    pairs = [(row["question"], row["answer"][:30].strip()) for row in ROWS[:18]]
    pairs[2] = (" ".join(pairs[2][:1] * 3), pairs[2][1])
    texts = [" ".join([row["answer"]] * 3) for row in ROWS[30:34]]
    examples = [
        {"condition": sentence(a), "context": [sentence(b)], "negative_context": []}
        if number % 2
        else {"context": [sentence(a)], "positive": sentence(b), "negative": []}
        for number, (a, b) in enumerate(pairs)
    ]
    torch.save((examples, texts), DATA / "merit.pt")

    def encode(number):
        (a, b), text = pairs[number], texts[number % len(texts)]
        ids = tokenizer(f"{a} {b}{tokenizer.eos_token}")["input_ids"][:limit]
        prompt = min(len(tokenizer(a)["input_ids"]), limit)
        prompt -= prompt // 2 * (prompt == len(ids))
        return (torch.tensor(ids), prompt), (torch.tensor(tokenizer(text)["input_ids"][:limit]), 1)

    def loss(batch):
        first, second = (sft_loss(model, side) for side in zip(*batch, strict=True))
        return 0.7 * first + 0.3 * second

    encoded = list(map(encode, range(18)))
    before = [sft_loss(model, side).item() for side in zip(*encoded[:BATCH], strict=True)]
    results = train(model, loss, encoded * 2)
    return {"loss": results["loss"], "grad_norm": results["grad_norm"], "terms": before}


def main():
    torch.manual_seed(0)
    write_codes()
    make.write_model("deep", make.BASE | {"model_type": "llama", "num_hidden_layers": 5})
    write_quantised("qwen2", double=True)
    write_quantised("llama3", double=False)
    write_adapter("qwen2", "all-linear")
    write_adapter("llama3", ["v_proj", "down_proj"])
    results = json.loads((DATA / "training.json").read_text())
    results["versions"] |= {m.__name__: m.__version__ for m in (peft, bitsandbytes)}
    results["sft"] |= {"lora": lora_sft("llama3"), "qlora": lora_sft("qwen2_nf4")}
    results["dpo"]["qlora"] = lora_dpo("qwen2_nf4")
    results["distill"]["qlora"] = lora_distill("llama3_nf4", "qwen2_nf4")
    results["layerskip"] = {
        "linear": layerskip({"dropout": 0.5, "curve": "linear", "scale": 0.1, "rotation": 3}),
        "exponential": layerskip(
            {"dropout": 0.6, "curve": "exponential", "scale": 1.0, "rotation": 2}
        ),
    }
    results["two_terms"] = two_terms()
    (DATA / "training.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
