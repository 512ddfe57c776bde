"""Whatever a reader is given, it returns a result or raises our own error, on one line."""

import json
import random
import re
import warnings
from collections import Counter

import pytest
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from moe.tables import lookup
from moe.tables.server_names import VLLM
from moe.tables.table import table_name
from moe.tiles.gpu import INTERPRETER
from moe.tiles.limits import pass_refusal
from tests.support.paths import SAMPLES
from tests.tuner.fakes import LAYER
from tests.tuner.targets.common import ENTRY, RECORDED, TRIALS, make_target
from tuner.cli.arguments import translate
from tuner.config.compose import compose_job
from tuner.config.job import split_shape
from tuner.config.typed import for_hydra, unquoted
from tuner.errors import TunerError
from tuner.targets.server.replay import read_trials
from tuner.workload.routing import check_routing

SHAPE = split_shape(LAYER, "bf16")
PIECES = (
    *("", "0", "1", "-1", "2", "64", "1.5", "1e400", "9" * 30, "9" * 5000, "NaN", "Infinity"),
    *(
        "null",
        "true",
        "[]",
        "{}",
        '"x"',
        "[[0]]",
        "#N/A",
        "é",
        "²",
        "٣",
        "\0",
        "\n",
        "\r",
        "\ufeff",
    ),
    *("${x}", "--", "sep=", *",;\t \"'[](){}=\\~*"),
)


def mutations(text, count):
    """`text`, with up to three of its words and marks replaced."""
    draw, parts = random.Random(0), re.findall(r'"\w*"|[\w.-]+|\W', text)
    for _ in range(count):
        changed = list(parts)
        for _ in range(draw.randint(1, 3)):
            changed[draw.randrange(len(parts))] = draw.choice([*PIECES, draw.choice(parts)])
        yield "".join(changed)


def check(read, text, count, ours=TunerError):
    """Both outcomes must occur, or the mutations tell nothing."""
    outcomes = Counter()
    for mutated in mutations(text, count):
        try:
            read(mutated)
            outcomes["read"] += 1
        except ours as error:
            foreign = not isinstance(error, ValueError) or isinstance(error, OmegaConfBaseException)
            assert foreign or "\n" not in str(error) or "\n" in mutated, mutated
            outcomes["refused"] += 1
    assert len(outcomes) == 2


@pytest.mark.filterwarnings("ignore:invalid escape sequence")  # NumPy evaluates its header.
@pytest.mark.parametrize(
    ("suffix", "text"),
    [(".csv", "a,b\n1,3\n2,0\n3,-1\n"), (".json", "[[1, 3], [2, 0]]"), (".npy", None)],
)
def test_routing_files(tmp_path, suffix, text):
    header = "{'descr': '|i1', 'fortran_order': False, 'shape': (2, 2), }"

    def read(mutated):
        data = mutated.encode()
        if text is None:
            data = b"\x93NUMPY\1\0" + len(data).to_bytes(2, "little") + data + bytes([1, 3, 2, 0])
        (path := tmp_path / f"{hash(mutated)}{suffix}").write_bytes(data)
        check_routing(str(path), SHAPE)

    check(read, text or header, 300)


@pytest.mark.parametrize("ours", [True, False], ids=["table", "server"])
def test_tuned_files(tmp_path, ours):
    name = table_name(SHAPE, INTERPRETER) if ours else VLLM.file_name(SHAPE, INTERPRETER.name)
    body = json.loads((SAMPLES / "table_v1.json").read_text()) if ours else {"1": ENTRY, "8": ENTRY}

    def read(mutated):
        (tmp_path / name).write_bytes(mutated.encode())
        with lookup.tables_from([tmp_path], shipped=False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                tiles = lookup.tiles_for(SHAPE, 8, INTERPRETER)
            except ValueError as error:
                assert name in str(error)
                raise
        assert pass_refusal(tiles, SHAPE, 8, INTERPRETER) is None

    check(read, json.dumps(body), 600, ValueError)


def test_recorded_trials(tmp_path):
    target = make_target(RECORDED[0], "hw=h100", "target=vllm")

    def read(mutated):
        (tmp_path / "trials.csv").write_bytes(mutated.encode())
        assert read_trials(tmp_path / "trials.csv", target.job, target.shape)

    check(read, "\n".join(TRIALS.read_text().splitlines()[:4]), 300)


def test_pasted_warnings():
    name = "E=16,N=3072,device_name=NVIDIA_H20,dtype=fp8_w8a8,block_shape=[128,128].json"
    line = f"(Worker pid=7) Using default MoE config. Config file not found at /a/b/{name}"
    check(lambda mutated: translate([mutated, "model=hunyuan3"]), line, 30)


def test_flags_and_overrides():
    line = "--model glm45 -tp 8 --dtype auto --batch-size 1 8 --save-dir a --seed 1 hw=h20 ep=1"

    def read(mutated):
        words = translate(mutated.replace("\0", "").split(" "))
        compose_job([word for word in words if "=" in word])

    # `python -m tuner` explains Hydra's errors in a line of its own.
    check(read, line, 25, (TunerError, HydraException, OmegaConfBaseException))


def test_any_path_reaches_hydra_whole():
    draw = random.Random(0)
    for _ in range(300):
        text = "a" + "".join(draw.choices([p for p in PIECES if len(p) < 9 and "$" not in p], k=4))
        (word,) = for_hydra([f"out={text}"])
        assert unquoted(word.removeprefix("out=")) == text
