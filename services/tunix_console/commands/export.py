"""tunixctl export"""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from tunix_common.errors import InputError
from tunix_console.commands import Step

_MARK = "tunix-export.txt"


def export(
    run: Annotated[
        Path,
        typer.Argument(
            metavar="RUN_DIR",
            help="A run folder. Or the run file, for a deployed run or one whose log is lost.",
        ),
    ],
    folder: Annotated[Path, typer.Argument(help="Where to write the model.")],
    adapter: Annotated[
        bool,
        typer.Option("--adapter", help="Write a LoRA run's adapter for PEFT, and do not merge it."),
    ] = False,
    step: Step = None,
    dtype: Annotated[
        Literal["float32", "bfloat16"],
        typer.Option(help="bfloat16 takes half of the space, but rounds a few small steps away."),
    ] = "float32",
) -> None:
    """Write a checkpoint as a Hugging Face model folder, with a model card."""
    from tunix_common.config.lora import LoraConfig
    from tunix_console.local.checkpoints import find_checkpoint
    from tunix_console.views.model_card import loader_of, write_model_card

    # A trainer on this machine may be holding the accelerator.
    os.environ["JAX_PLATFORMS"] = "cpu"
    config, saved, checkpoint_dir = find_checkpoint(run, step)
    lora = LoraConfig(**keys) if (keys := config["train"].get("lora")) else None
    if adapter and not lora:
        raise InputError(f"{run} was trained without train.lora. Leave out --adapter.")
    if folder.is_file() or (
        folder.is_dir() and any(folder.iterdir()) and not (folder / _MARK).exists()
    ):
        raise InputError(
            f"{folder} holds something other than an earlier export. Choose another folder."
        )
    if folder.resolve() == Path(config["model"]):
        raise InputError(
            f"{folder} is the model that this run started from. Choose another folder."
        )

    from tunix_trainer.export import export as write_model
    from tunix_trainer.export import export_adapter

    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()
    of_this_run = f"of the run {Path(config['run_dir']).name}\n"
    if (earlier := (folder / _MARK).read_text()) and not earlier.endswith(of_this_run):
        print(f"warning: this replaces the export in {folder}: {earlier.strip()}", file=sys.stderr)
    if adapter and lora:
        export_adapter(config["model"], checkpoint_dir, saved, folder, lora, dtype)
    else:
        write_model(config["model"], checkpoint_dir, saved, folder, lora, dtype)
    (folder / _MARK).write_text(f"Step {saved} {of_this_run}")
    write_model_card(folder, config, saved, run if run.is_dir() else Path(config["run_dir"]))
    print(f"Read the checkpoint {checkpoint_dir}/{saved}")
    if adapter:
        print(f"Load it with {loader_of(adapter)}: it may not apply to another class.")
    print(f"The {'adapter' if adapter else 'model'} after step {saved} is in {folder}")
