// Floating-point activations times a quantized panel, whose weights are widened in registers.
#pragma once
#include "staging.h"

INLINE Floats from_table(const float* table, Words codes) {
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((__m512i)codes, load(table));
#elif defined(__AVX2__)
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), (__m256i)codes),
                            _mm256_permutevar8x32_ps(load(table + 8), (__m256i)codes), (Floats)(codes << 28));
#else
    return Floats{table[codes[0] & 15], table[codes[1] & 15], table[codes[2] & 15], table[codes[3] & 15]};
#endif
}

template <Codec CODEC>
struct ToFloats : InFloats {
    static constexpr int PER_WORD = CODEC >= INT4 ? 8 : 4;
    const float* table;

    explicit ToFloats(const Matrix& matrix) : table(matrix.table) {}

    INLINE Floats value(Words words, int place) const {
        if constexpr (CODEC == INT4) return to_floats((Ints)(words >> 4 * place & 15));
        if constexpr (CODEC == TABLE4) return from_table(table, words >> 4 * place);
        Words top = words << (24 - 8 * place);
        if constexpr (CODEC == INT8) return to_floats((Ints)top >> 24);
        // An exponent of zero has no hidden one, and only there is the second of these the smaller.
        Floats normal = (Floats)((top >> 4 & 0x07F00000) + (120 << 23));
        return (Floats)((Words)smaller(normal, fma(normal, splat(2.f), splat(-0x1p-6f))) | (top & 0x80000000u));
    }

    INLINE Words weight(const char* at, int word, Ints zeros) const {
        return (Words)(value(load<Words>(at + word / PER_WORD * WORD_ROW), word % PER_WORD) - to_floats(zeros));
    }
};

template <typename Widening>
APART void multiply_dequantized(const Matrix& matrix, const char* at, const Staged& staged, Floats* all_sums) {
    constexpr int CODE_BYTES = Widening::STEP / Widening::PER_WORD * WORD_ROW;
    const Widening widening(matrix);
    with_sums(staged.rows, all_sums, [&](Int rows, Floats* sums) INLINED {
        const char* inputs = staged.inputs;
        for (Int column = 0; column < matrix.padded_columns;) {
            Group group(matrix, at);
            Int stop = std::min(column + matrix.padded_group, matrix.padded_columns);
            for (; column < stop; column += Widening::STEP, at += CODE_BYTES, inputs += rows * STEP_BYTES) {
                fetch_ahead<CODE_BYTES>(at);
                auto weight = [&](int word, int v) INLINED { return widening.weight(at + v * VECTOR_BYTES, word, group.zeros[v]); };
                multiply_step<Widening, Sums::ADD_SCALED>(weight, inputs, rows, sums, group.scales);
            }
        }
    });
}
