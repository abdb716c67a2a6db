// Activations times a panel of float32 or bfloat16 weights.
#pragma once
#include "staging.h"

// Weights that are stored as they are multiplied.
template <typename Arithmetic>
struct Plain : Arithmetic {
    using Item = typename Arithmetic::Input;
    static constexpr int PANEL_STEP_BYTES = STEP_WORDS * WORD_ROW;
    static INLINE Words weight(const char* at, int word, int vector) { return load<Words>(at + word * WORD_ROW + vector * VECTOR_BYTES); }
};

// bfloat16 weights that meet float32 activations.
struct Widened : InFloats {
    using Item = Half;
    static constexpr int PANEL_STEP_BYTES = STEP_WORDS / 2 * WORD_ROW;
    static INLINE Words weight(const char* at, int word, int vector) {
        Words pairs = Plain<InFloats>::weight(at, word / 2, vector);
        return word % 2 ? pairs & 0xFFFF0000u : pairs << 16;
    }
};

template <typename Format, Sums HOW = Sums::CONTINUE>
INLINE void multiply_dense_step(const char* weights, const char* inputs, Int rows, Floats* sums) {
    multiply_step<Format, HOW>([=](int word, int vector) INLINED { return Format::weight(weights, word, vector); }, inputs, rows, sums);
}

template <typename Format>
APART void multiply_dense(const Matrix& matrix, const char* at, const Staged& staged, Floats* all_sums) {
    with_sums(staged.rows, all_sums, [&](Int rows, Floats* sums) INLINED {
        const char* inputs = staged.inputs;
        for (const char* stop = at + matrix.panel_bytes; at < stop; at += Format::PANEL_STEP_BYTES, inputs += rows * STEP_BYTES) {
            fetch_ahead<Format::PANEL_STEP_BYTES>(at);
            multiply_dense_step<Format>(at, inputs, rows, sums);
        }
    });
}
