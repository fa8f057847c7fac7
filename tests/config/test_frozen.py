import pytest
import yaml

from hpcseq.config import frozen
from hpcseq.config.schema import Config, Resources


@pytest.mark.parametrize(("cpus", "shown"), [(None, 1), (1, 1), (4, 4)])
def test_programs_read_a_number_of_cpus_and_hpcseq_whether_it_was_set(tmp_path, cpus, shown):
    config, file = Config(resources=Resources(cpus_per_proc=cpus)), tmp_path / "frozen.yaml"
    file.write_text(frozen.dump(config))
    assert yaml.safe_load(file.read_text())["resources"]["cpus_per_proc"] == shown
    assert frozen.load(file) == config
