"""Fine-tune a converted model, pack it and save it to OUT/model.

python recipes/finetune.py granite-bmoe OUT --data shakespeare.txt
"""

from argparse import Namespace
from functools import partial

from bmoe_conversion import finetune
from command_line import Config, build_parser, run_recipe
from training import run_training


def finetune_model(options: Namespace, config: Config) -> None:
    run_training(partial(finetune, options.model), options, {"method": "scales"} | config)


if __name__ == "__main__":
    parser = build_parser(__doc__, "finetune.toml", positionals=["model"])
    parser.add_argument("--resume", action="store_true", help="resume from the last checkpoint in OUT")
    run_recipe(finetune_model, parser)
