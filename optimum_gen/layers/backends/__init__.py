"""The attention back ends. Each is one way to address the KV cache, from the host's page tables to the softmax."""

from optimum_gen.layers.backends.base import AttentionBackend, Columns, Layout, padded_rows
from optimum_gen.layers.backends.in_place import InPlaceAttention
from optimum_gen.layers.backends.page_list import PageListAttention
from optimum_gen.layers.backends.page_table import PageTableAttention, WalkedPageTableAttention
from optimum_gen.layers.backends.slots import SlotAttention, WalkedSlotAttention

BACKENDS: dict[str, type[AttentionBackend]] = {
    "slots": SlotAttention,
    "walked_slots": WalkedSlotAttention,
    "in_place": InPlaceAttention,
    "page_list": PageListAttention,
    "page_table": PageTableAttention,
    "walked_page_table": WalkedPageTableAttention,
}

__all__ = ["BACKENDS", "AttentionBackend", "Columns", "Layout", "SlotAttention", "padded_rows"]
