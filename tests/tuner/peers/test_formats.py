"""The table of the servers' formats."""

import pytest

from moe.tables.server_names import DTYPES
from tuner.peers.formats import SERVER_FORMATS


def test_every_format_with_a_file_name_has_a_row():
    assert SERVER_FORMATS.keys() == DTYPES.keys()


@pytest.mark.parametrize(
    ("name", "switches", "block_shape"),
    [
        ("bf16", set(), None),
        ("fp32", set(), None),
        ("fp8", {"use_fp8_w8a8"}, [64, 128]),
        ("fp8_tensor", {"use_fp8_w8a8"}, None),
        ("fp8_channel", {"use_fp8_w8a8", "per_channel_quant"}, None),
        ("int8", {"use_int8_w8a16"}, [0, 128]),
        ("int4", {"use_int4_w4a16"}, [0, 128]),
    ],
)
def test_the_launchers_arguments(name, switches, block_shape):
    format = SERVER_FORMATS[name]
    assert {switch for switch, on in format.switches().items() if on} == switches
    assert format.block_shape((64, 128)) == block_shape
