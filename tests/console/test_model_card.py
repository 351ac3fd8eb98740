"""What an export's card says of where the model came from, and what becomes of an edited one."""

import yaml

from tests.support.peers import Broker
from tests.support.runs import make_config
from tunix_broker.store.resuming import keys_of
from tunix_common.models.hub import ORIGIN_FILE
from tunix_console.views.model_card import write_model_card


def test_it_names_the_first_model_the_earlier_run_the_teacher_and_the_judge(tiny_model, tmp_path):
    earlier = Broker(make_config(tmp_path, tiny_model, run_dir="warm-start"))
    copy = tmp_path / "run/starting_model"
    copy.mkdir(parents=True)
    (copy / ORIGIN_FILE).write_text("../warm-start")
    settings = keys_of(earlier.config) | {"model": str(copy), "run_dir": str(tmp_path / "a`b")}
    settings["train"]["teacher"] = str(tmp_path / "large")
    settings["environments"][0]["judge"] = f"{tmp_path}/judge.py:rank"
    write_model_card(tmp_path, settings, 3, earlier.config.run_dir)
    card = (tmp_path / "README.md").read_text()
    assert "# `` a`b `` after step 3" in card and str(tmp_path) not in card
    assert "Load it with `transformers.AutoModelForCausalLM`" in card
    assert f"`{tiny_model.name}`, trained by tunix-platform in the run `warm-start`, and" in card
    recipe = yaml.safe_load(card.split("```")[1].removeprefix("yaml"))
    assert (recipe["train"]["teacher"], recipe["judges"]) == ("large", {"echo": "judge.py:rank"})


def test_only_a_card_that_was_edited_is_kept(tiny_model, tmp_path):
    config = Broker(make_config(tmp_path, tiny_model)).config
    for step in (1, 2):
        write_model_card(tmp_path, keys_of(config), step, config.run_dir)
    (card,) = tmp_path.glob("README*")
    card.write_text(edited := card.read_text().replace("This is", "Here is"))
    write_model_card(tmp_path, keys_of(config), 3, config.run_dir)
    assert [path.read_text() for path in tmp_path.glob("README-*")] == [edited]
    assert "after step 3" in card.read_text()
