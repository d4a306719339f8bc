"""prep recipes"""

import argparse

from prep.cli.common import Commands


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("recipes", help="list the recipes that are known by name")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from prep.recipe import shipped_recipes

    recipes = shipped_recipes()
    width = max(map(len, recipes))
    for name, file in recipes.items():
        print(f"{name:{width}}  {file.read_text().splitlines()[0].removeprefix('# ')}")
    return 0
