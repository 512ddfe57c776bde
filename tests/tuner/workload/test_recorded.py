"""Routing files, as people save them."""

import json

import numpy
import pytest
import torch

from tests.tuner.fakes import LAYER
from tuner.config.job import split_shape
from tuner.errors import TunerError
from tuner.workload.batches import Workload
from tuner.workload.recorded import read_ids
from tuner.workload.routing import check_routing, routing_identity

SHAPE = split_shape(LAYER, "bf16")
IDS = [[10, 3], [127, -1], [0, 1]]
WRITERS = {
    "ids.csv": lambda path: path.write_bytes("\ufeffe0;e1\r\n1;3\r\n\r\n3;1\r\n".encode()),
    "ids.txt": lambda path: numpy.savetxt(path, [[1, 3], [3, 1]]),
    "ids.json": lambda path: path.write_text(json.dumps([[1, 3], [3, 1]])),
    "ids.npy": lambda path: numpy.save(path, [[[1, 3]], [[3, 1]]]),
    "ids.pt": lambda path: torch.save(torch.tensor([[1, 3], [3, 1]]), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_recorded_routing_sends_all_tokens_to_two_experts(tmp_path, name):
    WRITERS[name](tmp_path / name)
    ids = (
        Workload(SHAPE, "swiglu", "cpu", routing=str(tmp_path / name)).batch(9).calls[0].routing.ids
    )
    assert ids.shape == (9, 2) and ids.unique().tolist() == [1, 3]
    assert routing_identity(str(tmp_path / name), SHAPE).startswith(name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2,1,0", r"\[tokens, 2\]"),
        ("0,4", "expert 4"),
        ("1,0\n0.5,0.5", "line 2"),
        ("1,0\n2", "line 2"),
        ("0,1\n2,3", "may be a token or pandas' default heading"),
        ("Layer 3\n0 1\n2 3", "line 2 is '0 1', which may be a token"),
        ("2,3\n2,(1)", "line 2"),
        ("1,x\n2,3", "line 1 is '1,x'"),
        ("nan,1,2\n0,1", "line 1"),
        ("nan,1\n0,1", "line 1"),
        ("2,1\n#N/A,1", "line 2"),
        ("#REF!,#REF!\n2,1", "line 1"),
        ("2,1\n,1,2", "line 2"),
        ("2,-99999999999", "line 1"),
        ("-1,-1\n-1,-1", "only empty slots"),
        ("", r"\[tokens, 2\]"),
    ],
)
def test_a_bad_routing_file_is_refused(tmp_path, text, message):
    (tmp_path / "ids.csv").write_text(text)
    with pytest.raises(TunerError, match=message):
        check_routing(str(tmp_path / "ids.csv"), SHAPE)


@pytest.mark.parametrize("delimiter", [" ", ","])
def test_numpys_default_format_loads(tmp_path, delimiter):
    numpy.savetxt(tmp_path / "ids", IDS, delimiter=delimiter, header="ids")
    assert read_ids(tmp_path / "ids").tolist() == IDS


@pytest.mark.parametrize(
    "text",
    [
        ",0,1\n0,10,3\n1,127,-1\n2,0,1\n",  # pandas, with its index
        '"","a","b"\n"1",10,3\n"2",127,-1\n"3",0,1\n',
        "sep=;\nLayer 3, top 2\n10,0;3,0;\n;;\n127;-1;\n0;1;",
        "[10, 3]\r[127, -1]\r[0, 1]  # the last",
        "[[ 10   3]\n [127  -1]\n [  0   1]]",
        "10\t3\n127\t-1\n0\t1",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_ways_of_saving_give_the_same_ids(tmp_path, text, encoding):
    (tmp_path / "ids.csv").write_bytes(text.encode(encoding))
    assert read_ids(tmp_path / "ids.csv").tolist() == IDS


@pytest.mark.parametrize(
    "text",
    [
        "first,second\n0,1\n2,3",
        "Routing\nslot 1;slot 2\n0;1\n2;3",
        "a b\n0 1\n2 3",
        ",0,1\n0,0,1\n1,2,3",
        "[0, 1]\n[2, 3]",
        "0.0 1.0\n2.0 3.0",
    ],
)
def test_a_first_token_that_counts_from_0_is_kept(tmp_path, text):
    (tmp_path / "ids.csv").write_text(text)
    assert read_ids(tmp_path / "ids.csv").tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize("value", [float("inf"), float("nan"), 0.5, -1e30])
def test_a_number_that_is_no_id_is_named_by_its_row(tmp_path, value):
    rows = [[0.0, 1.0], [2.0, value]]
    (tmp_path / "ids.json").write_text(json.dumps(rows))
    numpy.save(tmp_path / "ids.npy", rows)
    torch.save(torch.tensor(rows), tmp_path / "ids.pt")
    for path in tmp_path.iterdir():
        with pytest.raises(TunerError, match="row 2 holds"):
            check_routing(str(path), SHAPE)
