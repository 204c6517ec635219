"""Give each distinct parameter set of a stream a unique ID, so that a container header can list them all.

An encoder numbers its parameter sets from 0, so those of a re-encoded span would replace the original ones.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from streamconceal.bitstream.bits import BitstreamError
from streamconceal.bitstream.parameter_set_ids import (
    NalIds,
    NalLevel,
    get_nal_level,
    iter_substitute_ids,
    parse_ids,
    replace_ids,
)

_HVCC_HEADER_SIZE, _ARRAY_COMPLETENESS = 22, 0x80
_MAX_SET_SIZE = 0xFFFF


class _ParameterSet(NamedTuple):
    level: NalLevel
    set_id: int
    data: bytes

    @property
    def key(self) -> tuple[int, int]:
        return self.level, self.set_id


class ParameterSetRenumberer:
    def __init__(
        self, codec: str, original_sets: Iterable[bytes], *, length_size: int, removes_in_band_sets: bool
    ) -> None:
        """`original_sets` keep their IDs. Unless `length_size` is 0, they are from a configuration record."""
        self.length_size = length_size
        self.codec, self.removes_in_band_sets = codec, removes_in_band_sets
        self.is_header_sufficient = True
        """False once the stream has more parameter sets than IDs, and so needs in-band parameter sets."""
        self._input_sets: dict[tuple[int, int], tuple[bytes, NalIds]] = {}
        self._chains: dict[tuple[int, int], list[_ParameterSet]] = {}
        self._output_sets: dict[tuple[bytes, int], _ParameterSet] = {}
        """The key is the input NAL unit and the output ID of its parent."""
        self._id_holders: dict[tuple[int, int], _ParameterSet] = {}
        self._header_sets: dict[tuple[int, int], _ParameterSet] = {}
        self._initial_sets: set[_ParameterSet] = set()
        self._sent_sets: set[_ParameterSet] = set()
        self.rewrite_access_unit(original_sets, is_key_frame=False)
        if length_size:
            self._header_sets, self._initial_sets = dict(self._id_holders), set(self._id_holders.values())
        self._sent_sets = set(self._initial_sets)

    @property
    def header_sets(self) -> list[bytes]:
        return [self._header_sets[key].data for key in sorted(self._header_sets)]

    def _assign_id(self, nal_unit: bytes, ids: NalIds, parent_id: int) -> _ParameterSet:
        assert ids.set_id is not None
        candidates = ids.set_id.value, *iter_substitute_ids(self.codec, ids.level, ids.set_id.value)
        set_id = next((value for value in candidates if (ids.level, value) not in self._id_holders), None)
        if set_id is None:
            set_id, self.is_header_sufficient = ids.set_id.value, False
            replaced_set = self._id_holders[ids.level, set_id]
            self._output_sets = {key: item for key, item in self._output_sets.items() if item != replaced_set}
            self._initial_sets, self._sent_sets, self._chains = set(), set(), {}
        output_set = _ParameterSet(
            ids.level, set_id, replace_ids(self.codec, nal_unit, ids, set_id, parent_id)
        )
        self._output_sets[nal_unit, parent_id] = self._id_holders[output_set.key] = output_set
        return output_set

    def _resolve_chain(self, level: int, input_id: int) -> list[_ParameterSet]:
        """Return the output form of an input set, after its ancestors. It is empty if one is missing."""
        key = level, input_id
        if key not in self._chains and key in self._input_sets:
            nal_unit, ids = self._input_sets[key]
            ancestors = self._resolve_chain(level - 1, ids.parent_id.value) if ids.parent_id else []
            if ancestors or not ids.parent_id:
                parent_id = ancestors[-1].set_id if ancestors else 0
                output_set = self._output_sets.get((nal_unit, parent_id))
                output_set = output_set or self._assign_id(nal_unit, ids, parent_id)
                self._chains[key] = [*ancestors, output_set]
        return self._chains.get(key, [])

    def _send_sets(self, parameter_sets: list[_ParameterSet]) -> list[bytes]:
        if self.removes_in_band_sets and self.is_header_sufficient:
            return []
        self._sent_sets.update(parameter_sets)
        return [parameter_set.data for parameter_set in parameter_sets]

    def _rewrite_nal_unit(self, nal_unit: bytes) -> list[bytes]:
        ids = None
        with suppress(BitstreamError):
            ids = parse_ids(self.codec, nal_unit)
        if ids and ids.set_id and len(nal_unit) < _MAX_SET_SIZE // 2:
            self._input_sets[ids.level, ids.set_id.value] = nal_unit.rstrip(b"\0"), ids
            self._chains.clear()
            if chain := self._resolve_chain(ids.level, ids.set_id.value):
                return self._send_sets(chain[-1:])
        elif ids and not ids.set_id and ids.parent_id:
            chain = self._resolve_chain(NalLevel.PPS, ids.parent_id.value)
            if chain:
                for parameter_set in chain:
                    self._header_sets.setdefault(parameter_set.key, parameter_set)
                return [
                    *self._send_sets([item for item in chain if item not in self._sent_sets]),
                    replace_ids(self.codec, nal_unit, ids, 0, chain[-1].set_id),
                ]
        return [nal_unit]

    def rewrite_access_unit(self, nal_units: Iterable[bytes], *, is_key_frame: bool) -> list[bytes]:
        if is_key_frame:
            # A decoder that seeks to this frame has only the sets of the initial header.
            self._sent_sets = set(self._initial_sets)
        return [rewritten for nal_unit in nal_units for rewritten in self._rewrite_nal_unit(nal_unit)]

    def rebuild_record(self, record: bytes, record_nal_units: list[bytes]) -> bytes:
        """Return the avcC or hvcC `record`, which lists `record_nal_units`, with `header_sets`."""

        def serialize_array(nal_units: list[bytes]) -> bytes:
            return b"".join(len(nal_unit).to_bytes(2) + nal_unit for nal_unit in nal_units)

        if self.codec == "h264":
            sps_list, pps_list = (
                [nal_unit for nal_unit in self.header_sets if get_nal_level(self.codec, nal_unit) is level]
                for level in (NalLevel.SPS, NalLevel.PPS)
            )
            level_idc = max(sps[3] for sps in sps_list)
            return (
                bytes([1, *sps_list[0][1:3], level_idc, record[4], 0xE0 | len(sps_list[:31])])
                + serialize_array(sps_list[:31])
                + bytes([len(pps_list[:255])])
                + serialize_array(pps_list[:255])
                + record[7 + len(serialize_array(record_nal_units)) :]
            )
        arrays: dict[int, list[bytes]] = {}
        other_units = (
            nal_unit for nal_unit in record_nal_units if get_nal_level(self.codec, nal_unit) is None
        )
        for nal_unit in (*self.header_sets, *other_units):
            arrays.setdefault(nal_unit[0] >> 1 & 0x3F, []).append(nal_unit)
        result = record[:_HVCC_HEADER_SIZE] + bytes([len(arrays)])
        for nal_unit_type, nal_units in arrays.items():
            is_complete = self.removes_in_band_sets and self.is_header_sufficient
            is_complete &= get_nal_level(self.codec, nal_units[0]) is not None
            result += bytes([_ARRAY_COMPLETENESS * is_complete | nal_unit_type]) + len(nal_units).to_bytes(2)
            result += serialize_array(nal_units)
        return result
