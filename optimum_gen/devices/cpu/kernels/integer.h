// Activations rounded to int8 times a panel of int8 or int4 weights, by the dot products of x86.
#pragma once
#include "dequantized.h"

#if defined(__AVX2__)
#if defined(__AVX512F__)
#define X86(name) _mm512_##name
using Bytes = __m512i;
#else
#define X86(name) _mm256_##name
using Bytes = __m256i;
#endif

// The instructions want one side unsigned, so the weights are read this much too high.
#if defined(__AVX512VNNI__)
constexpr int excess(Codec codec) { return codec == INT4 ? 8 : 128; }
#else
constexpr int excess(Codec codec) { return codec == INT4 ? 8 : 0; }
#endif

// A NaN or an infinity ends up in the scale. For int4, codes lie as the low and high halves of the weights' bytes do.
INLINE void round_block(const float* from, Codec codec, Block& block, float* left_over = nullptr) {
    typedef int32_t Eight __attribute__((vector_size(32)));
    auto across = [](Eight value, auto join) {
        value = join(value, (Eight)_mm256_permute4x64_epi64((__m256i)value, 0x4E));
        value = join(value, (Eight)_mm256_shuffle_epi32((__m256i)value, 0x4E));
        return join(value, (Eight)_mm256_shuffle_epi32((__m256i)value, 0xB1));
    };
    auto higher = [](Eight a, Eight b) { return a > b ? a : b; };
    Eight peak = (Eight)_mm256_set1_ps(1e-30f), sum = {};
    UNROLLED for (int n = 0; n < 4; n++) peak = higher(peak, load<Eight>(from + 8 * n) & 0x7FFFFFFF);
    __m256 highest = (__m256)across(peak, higher), factor = 127.f / highest;
    __m256i codes[4];
    UNROLLED for (int n = 0; n < 4; n++) sum += (Eight)(codes[n] = _mm256_cvtps_epi32(load<__m256>(from + 8 * n) * factor));
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]), _mm256_packs_epi32(codes[2], codes[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    constexpr Int EVENS_FIRST = 0x0705030106040200, NEXT = EVENS_FIRST + 0x0808080808080808;
    if (codec == INT4) bytes = _mm256_shuffle_epi8(bytes, _mm256_setr_epi64x(EVENS_FIRST, NEXT, EVENS_FIRST, NEXT));
    store(block.codes, bytes);
    int32_t whole = across(sum, [](Eight a, Eight b) { return a + b; })[0];
    block.scale = highest[0] * (1 / 127.f), block.sum = whole * block.scale, block.offset = -excess(codec) * (uint32_t)whole;
    block.next = 0;
    UNROLLED for (int n = 0; n < 4; n++)
        if (left_over) store(left_over + 8 * n, _mm256_fnmadd_ps(_mm256_cvtepi32_ps(codes[n]), _mm256_set1_ps(block.scale), load<__m256>(from + 8 * n)));
}

// Most of the error comes from the few blocks with an outlier. Each of those gets a second block, after the row's `count`.
inline void round_row(const float* x, Int count, Codec codec, Block* blocks) {
    float squares = 0, left_over[BLOCK];
    for (Int n = 0; n < count; n++) round_block(x + n * BLOCK, codec, blocks[n]), squares += blocks[n].scale * blocks[n].scale;
    for (Int n = 0, spare = count; n < count && spare < count + count / 2; n++)
        if (blocks[n].scale * blocks[n].scale * count > 2 * squares) {
            round_block(x + n * BLOCK, codec, blocks[n], left_over);
            round_block(left_over, codec, blocks[spare]);
            blocks[n].next = spare++ - n;
        }
}

template <Codec CODEC>
struct IntegerPanel {
    static constexpr int QUADS = BLOCK / 4, BLOCK_BYTES = (CODEC == INT4 ? QUADS / 2 : QUADS) * WORD_ROW;

    static INLINE Bytes quad(const char* at, int index) {
        if constexpr (CODEC == INT4) return (Bytes)(load<Words>(at + index / 2 * WORD_ROW) >> index % 2 * 4 & 0x0F0F0F0F);
        return (Bytes)(load<Words>(at + index * WORD_ROW) ^ excess(CODEC) * 0x01010101u);
    }

    static INLINE Ints dot(const Bytes (&weights)[QUADS], const Block& block) {
        Ints sum = excess(CODEC) ? splat_word(&block.offset) : Ints{};
        [[maybe_unused]] Bytes pairs = {}, ones = X86(set1_epi16)(1);
        UNROLLED for (int q = 0; q < QUADS; q++) {
            Bytes x = (Bytes)splat_word(block.codes + 4 * q), w = weights[q];
#if defined(__AVX512VNNI__)
            sum = (Ints)_mm512_dpbusd_epi32((Bytes)sum, w, x);
#else
            if constexpr (CODEC == INT4) {  // a whole block's products fit in 16 bits
                pairs = X86(add_epi16)(pairs, X86(maddubs_epi16)(w, x));
                if (q == QUADS - 1) sum += (Ints)X86(madd_epi16)(pairs, ones);
                continue;
            }
#if defined(__AVX512F__)  // a pair fits only if the weights' signs move to the activations
            x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), Bytes{}, x);
#else
            x = _mm256_sign_epi8(x, w);
#endif
            sum += (Ints)X86(madd_epi16)(X86(maddubs_epi16)(X86(abs_epi8)(w), x), ones);
#endif
        }
        return sum;
    }

    // Adds to `sums`, which is [rows, PANEL].
    static APART void multiply(const Matrix& matrix, const char* at, const char* const* inputs, Int rows, Floats* sums) {
        constexpr int USUAL_ZERO = CODEC == INT4 ? 8 : 0;
        bool is_shifted = matrix.has_zeros || matrix.zero != USUAL_ZERO;
        for (Int index = 0, blocks = matrix.padded_columns / BLOCK; index < blocks;) {
            Group group(matrix, at);
            for (Int stop = std::min(index + matrix.padded_group / BLOCK, blocks); index < stop; index++, at += BLOCK_BYTES) {
                fetch_ahead<BLOCK_BYTES>(at);
                for (int vector = 0; vector < PANEL_VECTORS; vector += HELD) {
                    Bytes weights[HELD][QUADS];
                    UNROLLED for (int n = 0; n < HELD * QUADS; n++)
                        weights[n / QUADS][n % QUADS] = quad(at + (vector + n / QUADS) * VECTOR_BYTES, n % QUADS);
                    for (Int r = 0; r < rows; r++) {
                        Floats results[HELD], *own = sums + r * PANEL_VECTORS + vector;
                        UNROLLED for (int v = 0; v < HELD; v++) results[v] = own[v];
                        for (const Block* block = (const Block*)inputs[r] + index;; block += block->next) {
                            UNROLLED for (int v = 0; v < HELD; v++)
                                results[v] = fma(to_floats(dot(weights[v], *block)), group.scales[vector + v] * block->scale, results[v]);
                            if (is_shifted) UNROLLED for (int v = 0; v < HELD; v++) {
                                Floats shift = (float(USUAL_ZERO) - group.zeros[vector + v]) * group.scales[vector + v];
                                results[v] = fma(shift, splat(block->sum), results[v]);
                            }
                            if (__builtin_expect(!block->next, 1)) break;
                        }
                        UNROLLED for (int v = 0; v < HELD; v++) own[v] = results[v];
                    }
                }
            }
        }
    }
};
#endif
