"""Every setting, with its default, its meaning and its range. docs/settings.md is made of this."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxllm.files import CACHE


class Range(NamedTuple):
    words: str
    holds: Callable[[Any], bool]


POSITIVE = Range("above 0", lambda x: x > 0)
SHARE = Range("at most 1", lambda x: x <= 1)
RATE = Range("below 1", lambda x: x < 1)
WORD = Range("below 2**32", lambda x: x < 2**32)


def _one_of(*names: str) -> Range:
    return Range(f"one of {', '.join(name or "''" for name in names)}", names.__contains__)


class Setting(NamedTuple):
    default: bool | int | float | str
    meaning: str
    range: Range | None = None  # besides, no number may be negative
    objectives: tuple[str, ...] = ()  # if any, only these have it


def _only(objective: str, table: dict[str, Setting]) -> dict[str, Setting]:
    return {key: setting._replace(objectives=(objective,)) for key, setting in table.items()}


RUN = {
    "run_dir": Setting(
        "", "Metrics, checkpoints and the export. This and `cache_dir` may be `gs://...`"
    ),
    "cache_dir": Setting(
        str(CACHE),
        "Downloads, tokens, frozen models' results, baselines and compiled programs. Safe to "
        "delete between runs",
    ),
    "seed": Setting(42, "All randomness", WORD),
    "checkpoint.every": Setting(100, "In updates; 0 saves only the last, which is always saved"),
    "checkpoint.keep": Setting(2, "0 keeps all"),
    "checkpoint.best": Setting(
        "",
        "A metric such as `eval_loss` or `eval_piqa`. Its best checkpoint is kept too, and is the "
        "one exported",
    ),
    "export.dtype": Setting(
        "float32",
        "Sixteen bits round away changes below about 0.4% of a weight",
        _one_of("float32", "bfloat16", "float16"),
    ),
    "wandb.project": Setting("", "Nothing is sent anywhere unless this is set"),
    "wandb.entity": Setting("", "The team; by default your account's"),
    "wandb.name": Setting("", "The run's; by default wandb makes one up"),
}

MODEL = {
    "model.path": Setting(
        "",
        "A hub name (or `NAME@REVISION`) or a folder that transformers loads, also in "
        "bitsandbytes' NF4; a PEFT adapter, which names its own base; a run folder or one of its "
        "`checkpoints/N`; or a checkpoint of OLMo's trainer",
    ),
    "model.adapter": Setting("", "A PEFT adapter or a LoRA run, for the base at `model.path`"),
    "model.init": Setting(
        "pretrained",
        "`random` takes only the config and the tokenizer from `model.path`",
        _one_of("pretrained", "random"),
    ),
    "model.overrides": Setting(
        "",
        "JSON merged into `config.json`, for training and export: "
        """`'{"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}'`""",
    ),
    "model.quantize": Setting(
        "", "`nf4` keeps the projections in 4 bits, and needs `lora.rank`", _one_of("", "nf4")
    ),
    "model.quantize_block": Setting(
        64,
        "Weights for each NF4 scale, the teacher's too. It must divide each matrix's size",
        Range("a power of two from 32 to 4096", lambda x: x in [2**n for n in range(5, 13)]),
    ),
    "model.dtype": Setting(
        "auto",
        "Compute type: `bfloat16` on accelerators, `float32` on CPU. Trained weights, moments and "
        "summed gradients are always float32",
        _one_of("auto", "float32", "bfloat16"),
    ),
    "model.fp8": Setting(
        False,
        "Training's projections multiply 8-bit floats, with one scale for each operand, so packing "
        "and the mesh affect the rounding, and the loss changes by some percent. The head, "
        "adapters, frozen models and evaluation do not. For Hopper or later; not for DPO",
    ),
    "model.attention": Setting("auto", "`xla` turns cuDNN or splash off"),
    "model.recompute": Setting(
        "auto",
        "What the backward pass computes again: `none`, `mlp` (its two input products), `matmuls` "
        "(all but the attention kernel) or `all`. `auto` takes the fastest that fits",
        _one_of("auto", "none", "mlp", "matmuls", "all"),
    ),
    "model.offload": Setting(False, "What the backward pass needs waits in host memory"),
}

LORA = {
    "lora.rank": Setting(0, "0 trains the whole model"),
    "lora.alpha": Setting(16.0, "An adapter's output is multiplied by `alpha` / `rank`", POSITIVE),
    "lora.dropout": Setting(0.0, "Of an adapter's input. DPO ignores it", RATE),
    "lora.targets": Setting(
        "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj", "Any of these seven"
    ),
}

DATA = {
    "data.train": Setting(
        "", "A file, folder, glob, remote address or hub data set; or a YAML file of several"
    ),
    "data.eval": Setting(
        "", "Held-out data; empty means none. The bundled sample's goes with that sample alone"
    ),
    "data.prompt": Setting("", "A format string over a record, such as `{question}`; or detect"),
    "data.response": Setting("", "The same for the answer; in DPO, for the better one"),
    "data.rejected": Setting("", "The same for DPO's worse answer", objectives=("dpo",)),
    "data.filter": Setting(
        "", "`field == value` or `field != value`; records without the field pass"
    ),
    "data.transform": Setting("", "The name of a function that your config file has added"),
    "data.template": Setting("", "A Jinja file, another model, or `none`; by default the model's"),
    "data.label_mask": Setting("", "The targets of token files in `data.train`"),
    "data.eval_mask": Setting("", "The same for `data.eval`"),
    "data.max_length": Setting(
        2048,
        "Longer chats are cut on the right, and longer text is split",
        Range("at least 2", lambda x: x >= 2),
    ),
    "data.join": Setting(
        False, "Joins a source's raw text, and cuts it into windows of `data.max_length`"
    ),
    "data.terms": Setting(
        "", "Gives each source a token mean of its own, and that a weight: `pairs=0.5,text=0.5`"
    ),
    "data.shuffle": Setting(True, "Anew each epoch; otherwise file order"),
}

TRAINING = {
    "train.batch_size": Setting(
        8,
        "Examples (for DPO, pairs) in an update, over all devices. Any number works on any mesh",
        POSITIVE,
    ),
    "train.epochs": Setting(1, "Each drops its last, partial batch"),
    "train.steps": Setting(0, "If set, the number of updates; the data repeats as needed"),
    "train.eval_every": Setting(
        0, "In updates. There is always an evaluation before the first and after the last"
    ),
    "train.patience": Setting(
        0, "If set, the run ends after this many evaluations in a row without a new best"
    ),
    "train.row_tokens": Setting(
        0, "The most tokens that one replica computes at once; 0 derives it from the memory"
    ),
    "train.frozen": Setting(
        "auto",
        "A teacher or reference runs in a pass beforehand that fills a `cache`, or `inline` in "
        "every update. `auto` caches if that takes under half of the free disk",
        _one_of("auto", "cache", "inline"),
        objectives=("distill", "dpo"),
    ),
    "train.profile_step": Setting(0, "If set, that update's trace goes to `run_dir/profile`"),
}

EVALUATION = {
    "evaluation.tasks": Setting("", "Names and files, comma-separated"),
    "evaluation.data_dir": Setting("", "A folder of `<task>.jsonl`; by default the hub"),
    "evaluation.limit": Setting(0, "If set, the questions of each task"),
    "evaluation.bos": Setting(False, "Starts each multiple-choice question with BOS"),
    "evaluation.run_code": Setting(False, "Allows HumanEval, in a sandbox"),
    "evaluation.max_new_tokens": Setting(
        0, "0 means 128 for sample answers, 512 for questions and 1,024 for code"
    ),
    "evaluation.layers": Setting(0, "If set, tasks and sample answers exit after this many layers"),
    "evaluation.oracle": Setting(False, "Adds the oracle exit of whatever is generated"),
    "evaluation.samples": Setting(4, "Prompts whose answers are logged; 0 logs none"),
    "evaluation.prompts": Setting("", "A file of those prompts; by default `data.eval`'s first"),
}

OPTIMIZER = {
    "optimizer.learning_rate": Setting(2e-5, "AdamW's, at the peak"),
    "optimizer.schedule": Setting(
        "constant",
        "From the peak after warm-up to the floor at the last update",
        _one_of("constant", "linear", "cosine"),
    ),
    "optimizer.warmup": Setting(0, "Updates until the peak; it may outlast the run"),
    "optimizer.warmup_share": Setting(0.0, "If `warmup` is 0, that as a share of the run", SHARE),
    "optimizer.warmup_start": Setting(0.0, "Where warm-up starts, as a share of the peak", SHARE),
    "optimizer.floor": Setting(0.0, "Where the schedule ends, as a share of the peak", SHARE),
    "optimizer.b1": Setting(0.9, "The first moment's decay", RATE),
    "optimizer.b2": Setting(0.999, "The second moment's decay", RATE),
    "optimizer.eps": Setting(1e-8, "Added to the second moment's root", POSITIVE),
    "optimizer.weight_decay": Setting(0.0, "Decoupled, and multiplied by the rate"),
    "optimizer.decay_all": Setting(True, "False spares the embedding, norms and biases"),
    "optimizer.clip_norm": Setting(
        1.0, "Gradients are multiplied by min(1, `clip_norm` / (norm + 1e-6)). 0 turns that off"
    ),
    "optimizer.state": Setting(
        "fresh",
        "`carry` takes Adam's moments from `model.path`: a run, or OLMo's `optim.pt`. `auto` does "
        "if they are there, and says so if not",
        _one_of("fresh", "carry", "auto"),
    ),
    "optimizer.offload": Setting(False, "Adam's moments stay in host memory between updates"),
}

MESH = {
    "mesh.data": Setting(0, "Replicas. Spare devices end up here"),
    "mesh.fsdp": Setting(
        0,
        "Splits weights and optimizer state. 0 takes as many devices as pays, or all spare ones if "
        "`mesh.data` is set",
    ),
    "mesh.tensor": Setting(1, "Splits every matrix"),
    "mesh.context": Setting(1, "Splits a row's tokens"),
    "mesh.pipeline": Setting(1, "Splits the layers"),
}

DISTILL = {
    "teacher.path": Setting("", "Any supported model with the student's tokenizer"),
    "teacher.quantize": Setting("", "`nf4` keeps its projections in 4 bits", _one_of("", "nf4")),
    "distill.top_k": Setting(64, "The teacher's largest logits that count; 0 means all"),
    "distill.weight": Setting(
        0.85, "The divergence's share of the loss; the rest is cross-entropy", SHARE
    ),
    "distill.divergence": Setting(
        "forward_kl",
        "Between the teacher and the student",
        _one_of(
            *("forward_kl", "reverse_kl", "skewed_forward_kl", "skewed_reverse_kl"),
            *("js_divergence", "adaptive_kl"),
        ),
    ),
    "distill.temperature": Setting(1.0, "For both models", POSITIVE),
    "distill.teacher_temperature": Setting(1.0, "A further one for the teacher", POSITIVE),
    "distill.skew": Setting(
        0.1, "Lambda of the skewed divergences", Range("between 0 and 1", lambda x: 0 < x < 1)
    ),
    "distill.tail_mass": Setting(0.5, "Where `adaptive_kl` ends the tail", SHARE),
    "distill.on_prompt": Setting(False, "Adds the prompt's tokens to both terms"),
}

DPO = {
    "dpo.loss": Setting(
        "sigmoid",
        "The last two need no reference",
        _one_of("sigmoid", "hinge", "ipo", "simpo", "orpo"),
    ),
    "dpo.beta": Setting(0.1, "Scales the rewards. SimPO usually wants 2 or more", POSITIVE),
    "dpo.sft_weight": Setting(0.0, "Of the chosen answers' cross-entropy"),
    "dpo.label_smoothing": Setting(0.0, "For `sigmoid` and `simpo`", RATE),
    "dpo.simpo_margin": Setting(0.5, "SimPO's gamma"),
}

LAYERSKIP = {
    "layerskip.dropout": Setting(0.1, "The last layer's skip rate", RATE),
    "layerskip.curve": Setting(
        "linear", "How the rate rises with depth", _one_of("linear", "exponential")
    ),
    "layerskip.scale": Setting(0.1, "s, in the early exits' weights"),
    "layerskip.rotation": Setting(8, "R: each update trains every Rth exit. 1 trains all", WORD),
}

# By title and the page of the manual that says more.
SECTIONS = {
    ("Run", "runs"): RUN,
    ("Model", "recipes"): MODEL,
    ("LoRA", "adapters"): LORA,
    ("Data", "data"): DATA,
    ("Training", "runs"): TRAINING,
    ("Evaluation", "evaluation"): EVALUATION,
    ("Optimizer", "runs"): OPTIMIZER,
    ("Mesh", "clusters"): MESH,
    ("Distillation", "recipes"): _only("distill", DISTILL),
    ("DPO", "recipes"): _only("dpo", DPO),
    ("LayerSkip", "recipes"): _only("layerskip", LAYERSKIP),
}
SETTINGS = {key: setting for table in SECTIONS.values() for key, setting in table.items()}
