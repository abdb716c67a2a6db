// The inner loop of every floating-point product: a few weights stay in registers while all rows pass by.
//
// So a weight is read and unpacked once for any number of rows, and a row's sums are taken in the order of its inputs.
#pragma once
#include "matrix.h"

constexpr int STEP_WORDS = 8, STEP_BYTES = 4 * STEP_WORDS;  // of one row's activations in a step

// The two kinds of arithmetic. A word holds one float32, or two bfloat16.
struct InFloats {
    using Input = float;
    static constexpr int STEP = STEP_WORDS;
    static INLINE Floats keep(Floats inputs) { return inputs; }
    static INLINE Floats add(Floats sum, Words weights, Ints input) { return pinned(fma((Floats)input, (Floats)weights, sum)); }
};

#if defined(__AVX512BF16__)
struct InHalves {
    using Input = Half;
    static constexpr int STEP = 2 * STEP_WORDS;
    static INLINE Halves keep(Floats inputs) { return (Halves)_mm512_cvtneps_pbh(inputs); }
    static INLINE Floats add(Floats sum, Words weights, Ints input) {
        asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(input));  // GCC copies the intrinsic's operands
        return sum;
    }
};
#endif

template <int VALUE>
using Constant = std::integral_constant<int, VALUE>;

// Calls `visit(how many, first)` for TALL rows at a time, whose sums the processor can then take side by side.
template <int TALL, typename Visit>
INLINE void in_groups(Int rows, Visit visit) {
    Int row = 0;
    for (; row + TALL <= rows; row += TALL) visit(Constant<TALL>(), row);
    if constexpr (TALL > 3)
        if (row + 3 == rows) return visit(Constant<3>(), row);
    for (; row < rows; row++) visit(Constant<1>(), row);
}

enum class Sums { START, CONTINUE, ADD_SCALED };

// `inputs` is [rows, STEP_BYTES] and `sums` [rows, PANEL]. `weight(word, vector)` gives what meets a row's word.
template <typename Arithmetic, Sums HOW = Sums::CONTINUE, typename Weight>
INLINE void multiply_step(Weight weight, const char* inputs, Int rows, Floats* sums, const Floats* scales = nullptr) {
    // With 16 registers, half as many weights fit. A scale is applied once a step, so its weights are held whole.
    constexpr int WIDTH = LANES == 16 || HOW != Sums::ADD_SCALED ? 2 : 1, DEPTH = (LANES == 16 ? 16 : 8) / WIDTH;
    constexpr int TALL = LANES == 16 ? 4 : 3;
    UNROLLED for (int vector = 0; vector < PANEL_VECTORS; vector += WIDTH)
        UNROLLED for (int word = 0; word < STEP_WORDS; word += DEPTH) {
            Words held[DEPTH][WIDTH];
            UNROLLED for (int k = 0; k < DEPTH; k++)
                UNROLLED for (int v = 0; v < WIDTH; v++) held[k][v] = weight(word + k, vector + v);
            bool continues = HOW == Sums::CONTINUE || word > 0;
            in_groups<TALL>(rows, [&](auto group, Int row) INLINED {
                constexpr int ROWS = decltype(group)::value;
                Floats parts[ROWS][WIDTH], *own = sums + row * PANEL_VECTORS + vector;
                const char* x = inputs + row * STEP_BYTES + 4 * word;
                UNROLLED for (int r = 0; r < ROWS; r++)
                    UNROLLED for (int v = 0; v < WIDTH; v++) parts[r][v] = continues ? own[r * PANEL_VECTORS + v] : Floats{};
                UNROLLED for (int k = 0; k < DEPTH; k++)
                    UNROLLED for (int r = 0; r < ROWS; r++)
                        UNROLLED for (int v = 0; v < WIDTH; v++)
                            parts[r][v] = Arithmetic::add(parts[r][v], held[k][v], splat_word(x + r * STEP_BYTES + 4 * k));
                UNROLLED for (int r = 0; r < ROWS; r++)
                    UNROLLED for (int v = 0; v < WIDTH; v++) {
                        Floats& sum = own[r * PANEL_VECTORS + v];
                        sum = HOW == Sums::ADD_SCALED ? fma(parts[r][v], scales[vector + v], sum) : parts[r][v];
                    }
            });
        }
}

// Calls `walk(rows, sums)`. A single row's sums stay in registers, since each step would wait for them in memory.
template <typename Walk>
INLINE void with_sums(Int rows, Floats* sums, Walk walk) {
    if (rows > 1) return walk(rows, sums);
    Floats own[PANEL_VECTORS] = {};
    walk(1, own);
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[v] = own[v];
}
