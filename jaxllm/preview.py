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
        corpus = inputs.corpus
        tokenizer = inputs.tokenizer if has_tokenizer(inputs.model.folder) else None
        console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        for number in (n for n in flags.rows if 0 <= n < len(corpus)):
            console.print(inspection.example(corpus, number, config.seed, tokenizer))
        updates = inputs.sample(max(1, min(len(corpus) // config.train.batch_size, 64)))
        console.print("\n".join(inspection.report(corpus, inputs.held_out, updates)))


if __name__ == "__main__":
    main()
