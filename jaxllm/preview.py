"""Shows a recipe's data as the trainer gets it. It needs no weights."""

import argparse
from collections.abc import Sequence

from jaxllm import cli


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("jaxllm.preview", description=__doc__)
    parser.add_argument(
        "--rows", type=int, nargs="*", default=[0, 1], metavar="N", help="examples to print, from 0"
    )
    with cli.command():
        config, flags = cli.parse(parser, argv)
        from rich.console import Console

        from jaxllm.data import inspection
        from jaxllm.inputs import Inputs
        from jaxllm.model.hub import has_tokenizer

        inputs = Inputs(config)
        data, held_out = inputs.data, inputs.held_out.parts if inputs.held_out else []
        tokenizer = inputs.tokenizer if has_tokenizer(inputs.model.folder) else None
        console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        for corpus, name, _ in data.parts:
            if name:
                console.print(f"Source {name}", style="bold underline")
            for number in (n for n in flags.rows if 0 <= n < len(corpus)):
                console.print(inspection.example(corpus, number, config.seed, tokenizer))
            console.print("\n".join(inspection.report(corpus, [p.corpus for p in held_out])))
        train = config.train
        steps = train.steps or max(1, train.epochs * (len(data) // train.batch_size))
        savings = inspection.savings(inputs.sample(min(steps, 64)))
        length = f"The run: {steps:,} updates of {train.batch_size:,} examples"
        console.print("\n".join([length, *inputs.mixture_lines(steps), savings]))


if __name__ == "__main__":
    main()
