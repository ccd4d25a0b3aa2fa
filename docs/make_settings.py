"""Prints settings.md. `make docs` writes it, and a test holds the page to it."""

import json

from jaxllm import recipes, settings
from jaxllm.setting_table import SECTIONS, Setting

OPENING = """\
# Settings

`--config=FILE[:PRESET]` picks a recipe, and `--config.KEY=VALUE` overrides one setting. An unknown
key is an error, and so is a negative number. `--help` after `--config` lists a recipe's settings
with their values, and a run prints them and stores them in `config.json`. A
[file of your own](extending.md) can hold them too.

`make docs` writes this page from `jaxllm/setting_table.py`.
"""
HEAD = "| Key | Default | Meaning |\n|---|---|---|\n"


def page() -> str:
    configs = [dict(settings.flatten(recipes.load(name))) for name in recipes.bundled()]

    def row(key: str, setting: Setting) -> str:
        shown = f"`{json.dumps(setting.default).strip('"')}`" if setting.default != "" else ""
        if any(config.get(key, setting.default) != setting.default for config in configs):
            shown = "by recipe"
        shown = "`~/.cache/jaxllm`" if key == "cache_dir" else shown  # or in XDG_CACHE_HOME
        limit = f". Must be {setting.range.words}" if setting.range else ""
        return f"| `{key}` | {shown} | {setting.meaning}{limit} |\n"

    return OPENING + "".join(
        f"\n## {title}\n\nSee [{more}.md]({more}.md).\n\n{HEAD}"
        + "".join(row(*item) for item in table.items())
        for (title, more), table in SECTIONS.items()
    )


if __name__ == "__main__":
    print(page(), end="")
