"""pg/c_api.h and pg/c_api_mpi.h in ctypes' terms. A test compares this file with the headers."""

import ctypes
from ctypes import c_bool, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

TYPES: dict[str, Any] = {
    "b": c_bool,
    "d": c_double,
    "i": c_int32,
    "p": c_void_p,
    "q": c_int64,
    "s": c_char_p,
    "v": None,
    "z": c_size_t,
}

# Each function's result, a colon and its arguments, as letters of TYPES.
FUNCTIONS = {
    "abort": "p:psp",
    "abort_groups": "p:ppzsp",
    "admit": "p:pssp",
    "agree_on_replay": "p:pqp",
    "all_gather": "p:pppzip",
    "all_reduce": "p:pppziip",
    "all_to_all": "p:pppzip",
    "all_to_all_v": "p:pppppip",
    "allocate_symmetric": "p:ppzsp",
    "attach_callback": "p:ppzppssp",
    "attach_graph": "p:ppzppssp",
    "attachment_free": "v:p",
    "attachment_is_stale": "b:p",
    "barrier": "p:pp",
    "batch": "p:ppzp",
    "bootstrap_free": "v:p",
    "borrow_nccl": "p:pppzssp",
    "borrow_nccl_in_order": "p:pppzssp",
    "broadcast": "p:ppziip",
    "change_free": "v:p",
    "change_get_info": "p:pp",
    "change_get_report": "p:pp",
    "deadline_begin": "p:dp",
    "deadline_end": "v:p",
    "deadline_left": "b:p",
    "default_group": "p:psp",
    "destroy": "p:pp",
    "destroy_in_background": "p:pp",
    "dump": "p:pp",
    "environment_bootstrap": "p:spp",
    "error_absent_ranks": "z:ppz",
    "error_code": "i:p",
    "error_free": "v:p",
    "error_is_stale": "b:p",
    "error_message": "s:p",
    "error_new": "p:is",
    "find": "p:psp",
    "find_members": "p:ppzp",
    "group_copy": "p:pp",
    "group_equal": "b:pp",
    "group_finished": "p:pp",
    "group_free": "v:p",
    "group_get_info": "p:pp",
    "group_nccl": "p:pp",
    "group_set_collective_deadline": "p:pd",
    "group_stream": "p:pp",
    "initialize": "p:pss",
    "initialize_over": "p:pspzs",
    "inventory": "p:pp",
    "join_bootstrap": "p:psp",
    "join_bootstrap_at": "p:ssp",
    "judge_growth": "p:zpzp",
    "layout_coordinates": "p:siipzp",
    "layout_describe": "p:sip",
    "layout_group": "p:sisipzp",
    "layout_lane": "p:sp",
    "layout_neighbor": "p:siisibp",
    "leave": "p:pp",
    "list_groups": "p:ppzp",
    "new_group": "p:ppzpsp",
    "new_groups": "p:ppzsp",
    "new_staging": "p:pzsp",
    "pending_free": "v:p",
    "pending_is_done": "b:p",
    "pending_wait": "p:pp",
    "places": "p:ppzp",
    "receive": "p:ppziip",
    "reconfigure": "p:pssp",
    "recover": "p:pssp",
    "recycle": "p:pp",
    "recycle_groups": "p:ppzp",
    "recycle_groups_in_background": "p:ppzp",
    "recycle_in_background": "p:pp",
    "reduce": "p:pppziiip",
    "reduce_scatter": "p:pppziip",
    "register_buffer": "p:ppzpzsp",
    "register_window": "p:ppzpzsp",
    "registry_create": "p:ppp",
    "registry_free": "v:p",
    "registry_info": "p:pp",
    "release_attachment": "p:ppp",
    "release_groups": "p:ppzp",
    "release_in_background": "p:ppzp",
    "report_create": "p:ppp",
    "report_free": "v:p",
    "report_get_info": "p:pp",
    "report_get_item": "p:pzp",
    "report_to_json": "p:pp",
    "report_to_string": "p:pp",
    "resource_count": "z:",
    "resource_get": "p:zp",
    "resume": "p:p",
    "roll_call": "p:p",
    "send": "p:ppziip",
    "shrink": "p:pppzsp",
    "split": "p:ppiipsp",
    "staging_copy": "p:pppzp",
    "stand_by": "p:psp",
    "stop_callbacks": "b:d",
    "store_bootstrap": "p:piisp",
    "store_bootstrap_at": "p:siisp",
    "string_free": "v:p",
    "suspend": "p:pipzp",
    "symmetric_get_view": "p:pp",
    "synchronize": "p:pp",
    "trace": "p:pp",
    "value_set": "p:ppz",
    "version": "s:",
    "warm_up": "p:p",
    "witness_create": "p:ip",
    "witness_free": "v:p",
    "witness_take": "p:ppz",
}
MPI_FUNCTIONS = {
    "mpi_bootstrap_fortran": "p:ip",
    "mpi_finalize": "p:",
    "mpi_initialize": "p:pp",
}

# Each struct's fields after struct_size, in runs of one type.
STRUCTS = {
    "change_info": "p places spares lost left entered;"
    " z places_count spares_count lost_count left_count entered_count; d silence_seconds; i place;"
    " b rebuilt; 3b padding",
    "event": "d unix_seconds; s name group; p ranks; z rank_count; p cause; d elapsed_seconds",
    "group_info": "s name; p members; i size rank next previous backend; b stale nvls; p ranks",
    "group_request": "p members; z member_count; p spec",
    "group_spec": "s name lane net_name communicator_name;"
    " i min_ctas max_ctas cga_cluster_size nvls_priority;"
    " b has_cga_cluster_size high_priority_stream sharp cpu; i reserved;"
    " b deferred keep_order; 6b padding; s options",
    "info": "i rank size backend device; s backend_reason device_name nccl_version no_nvls_reason;"
    " q rounds messages bytes",
    "options": "i backend sharing; d deadline_seconds collective_deadline_seconds;"
    " p on_fault fault_context streams; z stream_count; s nvls_domain;"
    " i device keep_idle max_background nvls_slots nvls_reserve;"
    " b has_device no_watch_streams nonblocking connect lazy nvls_refuse_when_short"
    " nvls_change_environment nvls_no_probe; i reserved; p before_abort;"
    " b nvls_verify warm contain_faults watch_ranks; i spares; s secret dump_folder; p on_event;"
    " b no_call_events; 7b padding",
    "report_info": "z item_count; p forced error; d elapsed_seconds; b clean; 7b padding;"
    " p unchecked; b verified; 7b more_padding",
    "report_item": "s kind name site detail; p groups; z group_count bytes; d made_in_seconds;"
    " i outcome slots",
    "resource": "s name label; q noise; b bytes cumulative",
    "launch": "i rank size local_rank reserved",
    "store": "p context set get add remove release",
    "symmetric_view": "p local peers; z peer_count; p multicast; z bytes",
    "transfer": "p buffer; z count; i direction type peer reserved",
}


def _type_of(code: str) -> Any:
    """A letter of TYPES, or a number and a letter for an array."""
    return TYPES[code[-1]] * int(code[:-1]) if code[:-1] else TYPES[code]


def _define(name: str, runs: str) -> type[ctypes.Structure]:
    fields = [("struct_size", c_size_t)]
    for letter, *names in map(str.split, runs.split(";")):
        fields += [(field, _type_of(letter)) for field in names]
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


_CLASSES = {name: _define(name, runs) for name, runs in STRUCTS.items()}


def struct(type_name: str, /, **fields: Any) -> Any:
    """A `cohort_<type_name>` with its size and the given fields set."""
    kind = _CLASSES[type_name]
    return kind(struct_size=ctypes.sizeof(kind), **fields)


def struct_at(type_name: str, address: int) -> Any:
    """A view of one that the library has filled."""
    return _CLASSES[type_name].from_address(address)
