"""The reference pages under docs/, from the source: python -m scripts.reference"""

from . import cli, models, profiles, python, rules

NOTICE = "<!-- Written from the source by `python -m scripts.reference`. -->"


def pages() -> dict[str, str]:
    """By file name."""
    written = {}
    for module in (cli, models, profiles, python, rules):
        title, *parts = filter(None, module.page())
        name = module.__name__.rpartition(".")[2]
        written[f"{name}.md"] = "\n\n".join([title, NOTICE, *parts]) + "\n"
    return written
