// Activations rounded to bfloat16 times a panel of FP8 weights, or 4-bit weights with a table, by AVX-512's dot product.
#pragma once
#include "matrix.h"

#if defined(__AVX512BF16__)
// Codes are widened in 16-bit lanes, so a word pairs one of its first half with one of its second.
template <Codec CODEC>
struct HalfPanel {
    static constexpr int PER_WORD = CODEC == TABLE4 ? 8 : 4, WORD_PAIRS = PER_WORD / 2;
    static constexpr int PAIRS = LANES / 2, STEP_BYTES = LANES / PER_WORD * WORD_ROW;
    typedef Half Pairs __attribute__((vector_size(VECTOR_BYTES)));

    static INLINE Floats paired(Floats inputs) {
        Ints lane = lane_numbers(EVERY_LANE), place = lane % PER_WORD;
        return _mm512_permutexvar_ps((__m512i)(lane - place + place / 2 + place % 2 * WORD_PAIRS), inputs);
    }

    // `table` is the 16 values twice. For FP8 they are those with an exponent of zero.
    static INLINE __m512bh widened(Pairs codes, int pair, __m512i table) {
        if constexpr (CODEC == TABLE4) return (__m512bh)_mm512_permutexvar_epi16((__m512i)(codes >> 4 * pair), table);
        Pairs top = pair ? codes : codes << 8, low = pair ? codes >> 8 : codes, normal = (top >> 4 & Half{0x07F0}) + Half{120 << 7};
        __mmask32 is_small = _mm512_testn_epi16_mask((__m512i)top, _mm512_set1_epi16(0x7800));
        return (__m512bh)((Pairs)_mm512_mask_permutexvar_epi16((__m512i)normal, is_small, (__m512i)low, table) | (top & Half{0x8000}));
    }

    // Adds to `sums`, which is [rows, PANEL].
    static APART void multiply(const Matrix& matrix, const char* at, const char* const* inputs, Int rows, Floats* sums) {
        Floats values = CODEC == TABLE4 ? load(matrix.table) : to_floats(lane_numbers(EVERY_LANE)) * 0x1p-9f;
        __m512i table = (__m512i)_mm512_cvtne2ps_pbh(values, values);
        for (Int column = 0; column < matrix.padded_columns;) {
            Group group(matrix, at);
            Int stop = std::min(column + matrix.padded_group, matrix.padded_columns);
            for (; column < stop; column += LANES, at += STEP_BYTES) {
                fetch_ahead<STEP_BYTES>(at);
                __m512bh weights[PAIRS][PANEL_VECTORS];
                UNROLLED for (int n = 0; n < PAIRS * PANEL_VECTORS; n++) {
                    int k = n / PANEL_VECTORS, v = n % PANEL_VECTORS;
                    weights[k][v] = widened(load<Pairs>(at + k / WORD_PAIRS * WORD_ROW + v * VECTOR_BYTES), k % WORD_PAIRS, table);
                }
                for (Int r = 0; r < rows; r++) {
                    const Half* x = (const Half*)inputs[r] + column;
                    Floats parts[PANEL_VECTORS] = {}, *own = sums + r * PANEL_VECTORS;
                    UNROLLED for (int k = 0; k < PAIRS; k++)
                        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                            parts[v] = _mm512_dpbf16_ps(parts[v], weights[k][v], (__m512bh)splat_word(x + 2 * k));
                    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) own[v] = fma(parts[v], group.scales[v], own[v]);
                }
            }
        }
    }
};
#endif
