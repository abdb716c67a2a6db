// A packed weight, as packing.py lays it out.
//
// A panel holds PANEL outputs. Each has a 32-bit word with its next few weights, and the words lie side by side, so a
// lane sums one output in the order of its inputs. In a quantized panel each group starts with its scales and zeros.
#pragma once
#include "vectors.h"

constexpr int PANEL = 32, PANEL_VECTORS = PANEL / LANES, WORD_ROW = 4 * PANEL;
constexpr int BLOCK = 32;  // activations that share a scale when they are rounded to int8

enum Codec : Int { FLOAT32, BFLOAT16, INT8, FLOAT8, INT4, TABLE4 };
enum Form : Int { FLOATS, HALVES, BLOCKS };  // of the activations

struct Matrix {
    const char* panels;
    const float *bias, *table;
    const Int* order;
    Codec codec;
    Form form;
    Int outputs, columns, group, padded_group, padded_columns, panel_bytes, has_wide_scales, has_zeros, zero;
    const Int* starts;  // of the panels, where they are compact and so differ in size

    const char* panel(Int index) const { return panels + (starts ? starts[index] : index * panel_bytes); }
};

struct Block {
    int8_t codes[BLOCK];
    float scale, sum;
    int32_t offset;  // takes out what unsigned weights add
    union {
        int32_t next;  // in a prepared row: how many blocks further on is what rounding left over, or 0
        int32_t row;   // once staged: whose sums it adds to
    };
};

constexpr Int AHEAD = 4096;  // far enough to hide the memory's latency

// Fetching into L2 is faster than into L1, which has fewer slots for it.
template <int BYTES>
INLINE void fetch_ahead(const char* weights) {
    UNROLLED for (int line = 0; line < BYTES; line += LINE_BYTES) __builtin_prefetch(weights + AHEAD + line, 0, 2);
}

struct Group {
    Floats scales[PANEL_VECTORS];
    Ints zeros[PANEL_VECTORS];

    INLINE Group(const Matrix& matrix, const char*& at) {
        fetch_ahead<LINE_BYTES>(at);
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
            scales[v] = matrix.has_wide_scales ? load(at + v * VECTOR_BYTES) : widen(load<Halves>(at + v * sizeof(Halves)));
        at += PANEL * (matrix.has_wide_scales ? sizeof(float) : sizeof(Half));
        if (matrix.has_zeros) fetch_ahead<LINE_BYTES>(at);
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
            zeros[v] = matrix.has_zeros ? load_bytes(at + v * LANES) : (int32_t)matrix.zero + Ints{};
        at += matrix.has_zeros * PANEL;
    }
};
