"""The sidecar's substitution of severely wrong frames, and its error metric."""

import pytest

from tests.support.remote_harness import wait_until
from tests.support.sidecar_harness import LONG_TIMEOUT_OPTIONS, SidecarHarness, split_datagrams
from tests.support.streams import decode_frames, drop_packets, encode_stream, get_packets_by_picture


@pytest.mark.parametrize(("policy", "is_frozen"), [("conceal", True), ("estimate", False)])
def test_lost_scene_cut_is_frozen_only_by_the_conceal_policy(tmp_path, policy, is_frozen):
    clean = encode_stream("h264-p", 40, (176, 144), scene_cut_index=10)
    packets = get_packets_by_picture(clean)[10]
    with SidecarHarness(tmp_path) as harness:
        sidecar = harness.start_sidecar(
            "udp://127.0.0.1:0", tmp_path / "out.y4m", "--policy", policy, *LONG_TIMEOUT_OPTIONS
        )
        sidecar.send_datagrams(split_datagrams(drop_packets(clean, packets[len(packets) // 3 :][:3])))
        wait_until(lambda: sidecar.get_counter("pictures", state="clean") > 11)
        assert sidecar.get_metric("sidecar_estimated_error_count") == 24
        assert sidecar.get_metric("sidecar_estimated_error_sum") > 24 * 0.2
        assert sidecar.get_counter("frames", kind="frozen") == 24 * is_frozen
        sidecar.stop_gracefully()
    frames = decode_frames((tmp_path / "out.y4m").read_bytes())
    assert (frames[20][0] == frames[9][0]).all() == is_frozen
