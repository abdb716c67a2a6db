// FP8 weights, or 4-bit weights with a table, widened to bfloat16 for AVX-512's dot product.
#pragma once
#include "step.h"

#if defined(__AVX512BF16__)
// Codes are widened in 16-bit lanes, so a word pairs one of its first half with one of its second.
template <Codec CODEC>
struct ToHalves : InHalves {
    static constexpr int PER_WORD = CODEC == TABLE4 ? 8 : 4, WORD_PAIRS = PER_WORD / 2;
    typedef Half Pairs __attribute__((vector_size(VECTOR_BYTES)));

    static INLINE Floats paired(Floats inputs) {
        Ints lane = lane_numbers(EVERY_LANE), place = lane % PER_WORD;
        return _mm512_permutexvar_ps((__m512i)(lane - place + place / 2 + place % 2 * WORD_PAIRS), inputs);
    }

    __m512i table;  // the 16 values twice. For FP8 they are those with an exponent of zero

    explicit ToHalves(const Matrix& matrix) {
        Floats values = CODEC == TABLE4 ? load(matrix.table) : to_floats(lane_numbers(EVERY_LANE)) * 0x1p-9f;
        table = (__m512i)_mm512_cvtne2ps_pbh(values, values);
    }

    // These weights have no zeros.
    INLINE Words weight(const char* at, int word, Ints) const {
        Pairs codes = load<Pairs>(at + word / WORD_PAIRS * WORD_ROW);
        int pair = word % WORD_PAIRS;
        if constexpr (CODEC == TABLE4) return (Words)_mm512_permutexvar_epi16((__m512i)(codes >> 4 * pair), table);
        Pairs top = pair ? codes : codes << 8, low = pair ? codes >> 8 : codes, normal = (top >> 4 & Half{0x07F0}) + Half{120 << 7};
        __mmask32 is_small = _mm512_testn_epi16_mask((__m512i)top, _mm512_set1_epi16(0x7800));
        return (Words)((Pairs)_mm512_mask_permutexvar_epi16((__m512i)normal, is_small, (__m512i)low, table) | (top & Half{0x8000}));
    }
};
#endif
