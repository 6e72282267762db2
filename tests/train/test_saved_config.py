import json

import pytest

from tests.forks import forked
from tests.training import small_config, write_all_data
from train.records import saved_config, workdir
from train.run import train_and_evaluate
from train.settings.fields import as_json, flatten
from train.shipped import CONFIGS, shipped_config


def takes_text(config, name):
    *groups, last = name.split(".")
    for group in groups:
        config = config[group]
    return config.get_type(last) is str


@pytest.mark.parametrize("name", [file.stem for file in CONFIGS.values()])
def test_an_unset_field_takes_text_only_if_it_did_before_it_was_saved(name, tmp_path):
    config = shipped_config(name)
    (tmp_path / workdir.CONFIG).write_text(json.dumps(as_json(config)))
    restored = saved_config.get_config(str(tmp_path))
    unset = [field for field, value in flatten(config.to_dict()).items() if value is None]
    assert "data_dir" in unset
    assert [each for each in unset if takes_text(restored, each) != takes_text(config, each)] == []


def test_setting_an_unset_number_on_resuming_is_refused_as_a_change(tmp_path):
    train_and_evaluate(small_config("mnist", write_all_data(tmp_path / "data")), tmp_path / "run")
    result = forked("-m", "train.main", f"--workdir={tmp_path}/run", "--config.image_size=16")
    assert result.returncode == 1 and "image_size was None and is now 16." in result.stderr
