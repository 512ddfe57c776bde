"""Table files, and the look-up."""

import json
import logging
import shlex
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import triton

from moe.tables import lookup
from moe.tables.server_names import SERVERS, with_shared_expert
from moe.tables.table import Entry, Provenance, kernel_revision, merge_table, read_table, table_name
from moe.tiles.gpu import INTERPRETER
from moe.tiles.kinds.grouped import DIRECT_PAIRS
from moe.tiles.limits import pass_refusal
from moe.tiles.ranking import default_tiles
from moe.tiles.tile import Tile
from tests.support.paths import SAMPLES
from tests.tuner.fakes import LAYER
from tuner.config.compose import compose_job
from tuner.config.job import split_shape

SAMPLE = SAMPLES / "table_v1.json"
SHAPE, GPU = split_shape(LAYER, "bf16"), INTERPRETER
MEASURED = Provenance("measured", GPU.name, triton.__version__)
PREDICTED = replace(MEASURED, source="predicted")


def marked(mark, **changes):
    """Tiles that no ranking gives, told apart by their group."""
    return dict.fromkeys(("up", "down"), Tile(16, 32, 32, group_m=100 + mark % 900, **changes))


def save(folder, entries, provenance=MEASURED, shape=SHAPE, gpu=GPU):
    path = folder / table_name(shape, gpu)
    table = {(size, "forward"): Entry(tiles, provenance) for size, tiles in entries.items()}
    merge_table(path, table, provenance)
    return path


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(lookup.FOLDER_VARIABLE, str(tmp_path))
    yield tmp_path
    lookup.forget()


def test_version_1_reads_and_writes_back_unchanged(tmp_path):
    table = read_table(SAMPLE)
    assert table[1, "forward"].tiles["down"].cache_modifier == ".cg"
    assert table[8, "backward"].provenance.routing == "skewed"
    merge_table(tmp_path / "copy.json", table, table[1, "forward"].provenance)
    assert (tmp_path / "copy.json").read_text() == SAMPLE.read_text()


def test_a_layer_of_a_ranks_size_uses_the_table_tuned_for_that_rank(folder):
    shard = split_shape(LAYER | {"hidden_size": 256, "intermediate_size": 1536}, "fp8", tp=8)
    whole = split_shape(LAYER | {"hidden_size": 256, "intermediate_size": 192}, "fp8")
    assert shard != whole
    save(folder, {8: marked(1)}, shape=shard)
    assert lookup.tiles_for(whole, 8, GPU) == marked(1)
    save(folder, {8: marked(2)}, shape=whole)
    lookup.forget()
    assert [lookup.tiles_for(shape, 8, GPU) for shape in (shard, whole)] == [marked(1), marked(2)]


def test_a_layer_with_a_fused_shared_expert_falls_back_on_the_routed_experts_table(folder):
    fused = with_shared_expert(SHAPE)
    save(folder, {8: marked(1)})
    assert lookup.tiles_for(fused, 8, GPU) == marked(1)
    save(folder, {8: marked(2)}, shape=fused)
    lookup.forget()
    assert lookup.tiles_for(fused, 8, GPU) == marked(2)


REFERENCE_FORMATS = {
    **dict.fromkeys(("qwen3_235b tp=4", "qwen3_30b"), ("bf16", "bf12", "fp8", "fp7")),
    **dict.fromkeys(("glm45 tp=8", "hunyuan3 ep=4", "nemotron_nano"), ("bf16", "bf12")),
    "qwen3_235b ep=4": ("fp8", "fp7"),
    "gpt_oss_120b": ("mxfp4", "mxfp4_a8"),
}


@pytest.mark.parametrize(
    "overrides",
    [
        *(
            f"model={model} dtype={format}"
            for model, formats in REFERENCE_FORMATS.items()
            for format in formats
        ),
        *(
            f"model={model} dtype={format}"
            for model in ("qwen3_235b tp=4", "qwen3_30b")
            for format in ("int8", "int4", "int4_a8", "mxfp4", "mxfp4_a8", "nvfp4")
        ),
        *(f"model=qwen3_235b tp=4 dtype={format}" for format in ("fp8_channel", "fp8_tensor")),
        *(
            f"hw=h200 model={model} dtype={format}"
            for model in ("qwen3_235b tp=4", "qwen3_30b")
            for format in ("bf12", "fp8", "int4")
        ),
    ],
)
def test_the_shipped_tables_are_found_and_every_entry_runs(overrides):
    job = compose_job(["hw=h100", *overrides.split()])
    with lookup.tables_from([]):
        (path,) = lookup.table_paths(job.shape, job.gpu)
        table = read_table(path)
        assert {tokens for tokens, _ in table} == set(job.batch_sizes)
        for (tokens, pass_name), entry in table.items():
            assert entry.provenance.source == "measured"
            assert lookup.tiles_for(job.shape, tokens, job.gpu, pass_name) == entry.tiles


def test_names_tell_apart_what_vllms_do_not():
    changes = {"hidden_size": 128, "top_k": 1, "gated": False, "total_experts": 8, "format": "fp16"}
    shapes = [SHAPE, *(replace(SHAPE, **{name: value}) for name, value in changes.items())]
    names = {table_name(shape, GPU) for shape in shapes}
    assert len(names) == len(shapes)
    assert all(name.startswith("E=4,N=32,device_name=") for name in names)


def test_runs_merge_and_a_prediction_never_replaces_a_measurement(tmp_path):
    save(tmp_path, {1: marked(1), 2: marked(2)})
    save(tmp_path, {2: marked(3), 4: marked(4)}, PREDICTED)
    table = read_table(save(tmp_path, {1: marked(5)}))
    found = {key[0]: (e.tiles["up"].group_m - 100, e.provenance.source) for key, e in table.items()}
    assert found == {1: (5, "measured"), 2: (2, "measured"), 4: (4, "predicted")}


def test_writers_that_share_a_file_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        (path,) = set(pool.map(lambda size: save(tmp_path, {size: marked(size)}), range(1, 33)))
    assert len(read_table(path)) == 32
    assert {each.name for each in tmp_path.iterdir()} == {path.name, ".lock"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "format_version is 2.*upgrade"),
        ('"1": {', '"one": {', "'one'"),
        ('"1": {', '"08": {', "token count 8 twice"),
        ('"1": {', '"99999999999": {', "token count up to"),
        ('"1": {', '"8": {', "'8' appears twice"),
        ('"BLOCK_SIZE_N": 64', '"BLOCK_SIZE_N": 48', "configs.8.down: BLOCK_SIZE_N=48"),
        ('"swap"', '"swop"', "configs.1.up: unknown key 'swop'"),
        ('"grad_down"', '"grad_up"', "'grad_up'"),
        ("  }\n}", "", "line"),
    ],
)
def test_a_broken_table_is_named_and_left_alone(tmp_path, old, new, message):
    path, text = tmp_path / table_name(SHAPE, GPU), SAMPLE.read_text().replace(old, new)
    path.write_text(text)
    with pytest.raises(ValueError, match=message) as error:
        save(tmp_path, {1: marked(1)})
    assert str(path) in str(error.value) and path.read_text() == text


def test_a_table_from_another_triton_loads_with_one_warning(folder):
    edited = "\ufeff" + SAMPLE.read_text().replace("\n", "\r\n")
    (folder / table_name(SHAPE, GPU)).write_bytes(edited.encode())
    with pytest.warns(UserWarning, match=rf"3\.1\.0.*{triton.__version__}") as caught:
        found = [lookup.tiles_for(SHAPE, tokens, GPU) for tokens in (1, 8)]
    assert len(caught) == 1 and found[1] == read_table(SAMPLE)[8, "forward"].tiles


OTHER_TRITON = replace(MEASURED, triton="3.1.0")
OTHER_KERNELS = replace(MEASURED, kernel_revision="0123456789ab")


@pytest.mark.parametrize(
    ("users", "shipped", "winner", "warning"),
    [
        (OTHER_TRITON, MEASURED, 3, r"3\.1\.0.*shipped table comes before.*python -m tuner"),
        (OTHER_KERNELS, OTHER_KERNELS, 3, "kernels of another version.*shipped table comes before"),
        (OTHER_KERNELS, OTHER_TRITON, 1, "kernels of another version.*still used"),
    ],
)
def test_outdated_entries_give_way_to_a_table_shipped_for_this_triton(
    folder, monkeypatch, users, shipped, winner, warning
):
    monkeypatch.setattr(lookup, "SHIPPED", folder / "shipped")
    save(lookup.SHIPPED, {8: marked(3), 64: marked(3)}, shipped)
    save(folder, {8: marked(1), 512: marked(1)}, users)
    save(folder, {64: marked(2)}, replace(MEASURED, kernel_revision=kernel_revision()))
    with pytest.warns(UserWarning, match=warning) as caught:
        found = [lookup.tiles_for(SHAPE, tokens, GPU) for tokens in (8, 64, 512)]
    assert len(caught) == 1 and found == [marked(winner), marked(2), marked(1)]


def test_the_nearest_size_serves_only_inside_the_tuned_range(folder):
    save(folder, {size: marked(size) for size in (2, 8, 1024)})
    for tokens, size in {2: 2, 3: 2, 5: 8, 24: 8, 400: 1024}.items():
        assert lookup.tiles_for(SHAPE, tokens, GPU) == marked(size)
    for tokens in (1, 100, 1025, 2048):
        assert lookup.tiles_for(SHAPE, tokens, GPU) == default_tiles(SHAPE, tokens, GPU)


def test_tiles_that_cannot_serve_a_call_give_way_silently(folder):
    most = DIRECT_PAIRS // SHAPE.top_k
    save(folder, {most: marked(1, kernel="direct"), 2 * most: marked(2)})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert lookup.tiles_for(SHAPE, most + 1, GPU) == marked(2)
        assert lookup.tiles_for(SHAPE, most, GPU, without=frozenset({"direct"}))["up"].sorts
        odd = replace(SHAPE, standard_layout=False)
        assert lookup.tiles_for(odd, most, GPU) == default_tiles(odd, most, GPU)


@pytest.mark.parametrize(
    ("tile", "reason"),
    [(Tile(128, 256, 128, num_stages=4), "shared memory"), (Tile(16, 64, 256), "one scale")],
)
def test_a_tile_that_cannot_run_gets_a_warning_and_the_default(folder, tile, reason):
    job = compose_job(["model=qwen3_30b", "hw=l40s", "dtype=fp8"])
    save(folder, {64: {"up": tile, "down": tile}}, shape=job.shape, gpu=job.gpu)
    with pytest.warns(UserWarning, match=reason):
        found = lookup.tiles_for(job.shape, 64, job.gpu)
    assert pass_refusal(found, job.shape, 64, job.gpu) is None


@pytest.mark.parametrize(
    ("key", "value"), [("GROUP_SIZE_M", 2**31 - 1), ("num_warps", 64), ("persistent", 10**9)]
)
def test_a_setting_out_of_range_gets_a_warning_and_the_default(folder, key, value):
    tile = Tile.from_json(marked(1)["up"].to_json() | {key: value})
    save(folder, {8: {"up": tile, "down": tile}})
    with pytest.warns(UserWarning, match=f"{key}={value}"):
        assert lookup.tiles_for(SHAPE, 8, GPU) == default_tiles(SHAPE, 8, GPU)


def test_the_order_of_places(folder, tmp_path_factory, monkeypatch):
    def group():
        return lookup.tiles_for(SHAPE, 8, GPU)["up"].group_m

    monkeypatch.setattr(lookup, "SHIPPED", tmp_path_factory.mktemp("shipped"))
    save(lookup.SHIPPED, {8: marked(1), 16: marked(1)})
    assert group() == 101
    theirs = folder / SERVERS["vllm"].file_name(SHAPE, GPU.name)
    theirs.write_text(json.dumps({"8": marked(2)["up"].to_json()}))
    lookup.forget()
    assert group() == 102
    save(folder, {8: marked(3)})
    lookup.forget()
    assert group() == 103 and lookup.tiles_for(SHAPE, 16, GPU) == marked(1)
    with lookup.tables_from([], shipped=False):
        assert group() < 100 and lookup.table_paths(SHAPE, GPU) == []
    monkeypatch.delenv(lookup.FOLDER_VARIABLE)
    assert group() == 101


def test_a_predicted_table_comes_after_a_shipped_measurement(folder, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(lookup, "SHIPPED", tmp_path_factory.mktemp("shipped"))
    save(lookup.SHIPPED, {8: marked(1)})
    save(folder, {8: marked(2), 16: marked(2)}, PREDICTED)
    assert [lookup.tiles_for(SHAPE, size, GPU) for size in (8, 16)] == [marked(1), marked(2)]


def test_token_counts_reach_every_result(folder):
    save(folder, {5: marked(1), 50: marked(2, kernel="direct"), 1300: marked(3)})

    def results(counts):
        return {tuple(lookup.tiles_for(SHAPE, tokens, GPU).values()) for tokens in counts}

    assert results(range(1, 3000)) <= results(lookup.token_counts(SHAPE, GPU))


@pytest.mark.parametrize(
    "overrides",
    [
        "model=qwen3_235b dtype=fp8 tp=8",
        "model=nemotron_nano ep=4",
        "model=kimi_k2 dtype=int4 dtype.up_block=[1,32] dtype.down_block=[1,32]",
        "model=glm45 dtype=fp8_tensor local_experts=23",
    ],
)
def test_an_untuned_shape_logs_one_command_that_tunes_it(folder, caplog, overrides):
    job = compose_job([*overrides.split(), "hw=l40s"])
    with caplog.at_level(logging.WARNING, "moe"):
        for tokens in (1, 64):
            lookup.tiles_for(job.shape, tokens, job.gpu)
    (message,) = caplog.messages
    command = shlex.split(message.partition("python -m tuner")[2])
    assert compose_job([*command, "hw=l40s"]).shape == job.shape
