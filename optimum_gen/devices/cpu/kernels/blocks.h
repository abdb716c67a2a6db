// Rounds a row of activations to int8, with a scale for each block.
#pragma once
#include "matrix.h"

#if defined(__AVX2__)
// The instructions want one side unsigned, so the weights are read this much too high.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool HAS_VNNI = true;
#else
constexpr bool HAS_VNNI = false;
#endif
constexpr int excess(Codec codec) { return codec == INT4 ? 16 : HAS_VNNI ? 128 : 0; }

// A NaN or an infinity ends up in the scale.
INLINE Floats block_peaks(const float* from) {
    Ints peak = (Ints)splat(1e-30f);
    UNROLLED for (int v = 0; v < BLOCK / LANES; v++) {
        Ints size = load<Ints>(from + v * LANES) & 0x7FFFFFFF;
        peak = size > peak ? size : peak;
    }
    return (Floats)peak;
}

// For int4, codes lie as the low and high halves of the weights' bytes do.
INLINE void round_block(const float* from, float peak, float factor, Codec codec, Block& block, float* left_over = nullptr) {
    float scale = peak * (1 / 127.f);
    __m256i codes[4];
    UNROLLED for (int n = 0; n < 4; n++) {
        codes[n] = _mm256_cvtps_epi32(load<__m256>(from + 8 * n) * factor);
        if (left_over) store(left_over + 8 * n, _mm256_fnmadd_ps(_mm256_cvtepi32_ps(codes[n]), _mm256_set1_ps(scale), load<__m256>(from + 8 * n)));
    }
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]), _mm256_packs_epi32(codes[2], codes[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    constexpr Int EVENS_FIRST = 0x0705030106040200, NEXT = EVENS_FIRST + 0x0808080808080808;
    if (codec == INT4) bytes = _mm256_shuffle_epi8(bytes, _mm256_setr_epi64x(EVENS_FIRST, NEXT, EVENS_FIRST, NEXT));
    store(block.codes, bytes);

    // The sums of each word's first two codes, and of its last two.
    __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
    __m128i halves = _mm_add_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
    halves = _mm_add_epi16(halves, _mm_shuffle_epi32(halves, 0x4E));
    int32_t both = _mm_cvtsi128_si32(_mm_add_epi16(halves, _mm_shuffle_epi32(halves, 0xB1)));
    int32_t low = (int16_t)both, high = both >> 16;
    block.scale = scale, block.sum = (low + high) * scale, block.next = 0;
    // Without VNNI, int4 is summed in the two halves of a word.
    block.offset = HAS_VNNI ? -excess(codec) * (low + high) : (uint16_t)(-excess(codec) * low) | (uint32_t)(-excess(codec) * high) << 16;
}

// Most of the error comes from the few blocks with an outlier. Each of those gets a second block, after the row's `count`.
inline void round_row(const float* x, Int count, Codec codec, Block* blocks) {
    auto higher = [](Floats a, Floats b) INLINED { return (Floats)((Ints)a > (Ints)b ? (Ints)a : (Ints)b); };
    Floats squares = {};
    for (Int first = 0; first < count; first += LANES) {
        Floats each[LANES];
        UNROLLED for (int n = 0; n < LANES; n++) each[n] = first + n < count ? block_peaks(x + (first + n) * BLOCK) : Floats{};
        Floats peaks = reduce_each(each, higher), factors = 127.f / peaks, scales = peaks * (1 / 127.f);
        squares = fma(scales, scales, squares);
        for (Int n = 0; n < std::min<Int>(LANES, count - first); n++)
            round_block(x + (first + n) * BLOCK, peaks[n], factors[n], codec, blocks[first + n]);
    }
    float twice_squares = 2 * total(squares), left_over[BLOCK];
    for (Int first = 0, spare = count; first < count; first += 64) {
        uint64_t outliers = 0;  // gathered first, since a branch on each block cannot be predicted
        for (Int n = first; n < std::min(first + 64, count); n++)
            outliers |= uint64_t(blocks[n].scale * blocks[n].scale * count > twice_squares) << (n - first);
        for (; outliers && spare < count + count / 2; outliers &= outliers - 1) {
            Int n = first + __builtin_ctzll(outliers);
            float peak = reduce(block_peaks(x + n * BLOCK), higher);
            round_block(x + n * BLOCK, peak, 127.f / peak, codec, blocks[n], left_over);
            peak = reduce(block_peaks(left_over), higher);
            round_block(left_over, peak, 127.f / peak, codec, blocks[spare]);
            blocks[n].next = spare++ - n;
        }
    }
}
#endif
