// Float32 activations times a quantized panel. A few weights at a time are widened in registers, and meet every row.
#pragma once
#include "matrix.h"

constexpr int HELD = LANES == 16 ? 2 : 1;  // vectors of outputs whose weights fit in the registers
constexpr int STEP = 8;                    // inputs, to which groups are padded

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
struct Dequantizer {
    static constexpr int PER_WORD = CODEC >= INT4 ? 8 : 4, STEP_BYTES = STEP / PER_WORD * WORD_ROW;

    static INLINE Floats value(const Matrix& matrix, Words words, int place) {
        if constexpr (CODEC == INT4) return to_floats((Ints)(words >> 4 * place & 15));
        if constexpr (CODEC == TABLE4) return from_table(matrix.table, words >> 4 * place);
        Words top = words << (24 - 8 * place);
        if constexpr (CODEC == INT8) return to_floats((Ints)top >> 24);
        // An exponent of zero has no hidden one, and only there is the second of these the smaller.
        Floats normal = (Floats)((top >> 4 & 0x07F00000) + (120 << 23));
        return (Floats)((Words)smaller(normal, fma(normal, splat(2.f), splat(-0x1p-6f))) | (top & 0x80000000u));
    }

    // Adds to `sums`, which is [rows, PANEL].
    static APART void multiply(const Matrix& matrix, const char* at, const char* const* inputs, Int rows, Floats* sums) {
        for (Int column = 0; column < matrix.padded_columns;) {
            Group group(matrix, at);
            Int stop = std::min(column + matrix.padded_group, matrix.padded_columns);
            for (; column < stop; column += STEP, at += STEP_BYTES) {
                fetch_ahead<STEP_BYTES>(at);
                for (int vector = 0; vector < PANEL_VECTORS; vector += HELD) {
                    Floats weights[HELD][STEP];
                    UNROLLED for (int n = 0; n < HELD * STEP; n++) {
                        int k = n % STEP, v = vector + n / STEP;
                        Words words = load<Words>(at + k / PER_WORD * WORD_ROW + v * VECTOR_BYTES);
                        weights[n / STEP][k] = value(matrix, words, k % PER_WORD) - group.zeros[v];
                    }
                    for (Int r = 0; r < rows; r++) {
                        const float* x = (const float*)inputs[r] + column;
                        Floats parts[HELD], *own = sums + r * PANEL_VECTORS + vector;
                        UNROLLED for (int v = 0; v < HELD; v++) {
                            parts[v] = splat(x[0]) * weights[v][0];
                            UNROLLED for (int k = 1; k < STEP; k++) parts[v] = fma(splat(x[k]), weights[v][k], parts[v]);
                        }
                        UNROLLED for (int v = 0; v < HELD; v++) own[v] = fma(parts[v], group.scales[vector + v], own[v]);
                    }
                }
            }
        }
    }
};
