// Activations rounded to int8 times a panel of int8 or int4 weights, by the dot products of x86.
//
// As in step.h, a block's weights stay in registers while all rows pass by.
#pragma once
#include "blocks.h"
#include "staging.h"

#if defined(__AVX2__)
using Bytes = decltype(X86(set1_epi8)(0));

// int4's zeros are taken out of its codes. Those of int8 would not fit, so a SHIFTED panel takes them out of the sums.
template <Codec CODEC, bool SHIFTED = false>
struct IntegerPanel {
    static constexpr int QUADS = BLOCK / 4, BLOCK_BYTES = (CODEC == INT4 ? QUADS / 2 : QUADS) * WORD_ROW;
    static constexpr int WIDTH = LANES == 16 ? 2 : 1, TALL = HAS_VNNI || LANES == 16 ? 4 : 2;

    static INLINE Bytes quad(const char* at, int index, Words lift) {
        if constexpr (CODEC == INT4) return (Bytes)((load<Words>(at + index / 2 * WORD_ROW) >> index % 2 * 4 & 0x0F0F0F0F) + lift);
        return (Bytes)(load<Words>(at + index * WORD_ROW) ^ excess(CODEC) * 0x01010101u);
    }

    static INLINE Bytes add(Bytes sum, Bytes weights, Bytes x) {
#if defined(__AVX512VNNI__)
        asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));  // as in step.h
        return sum;
#elif defined(__AVXVNNI__)
        return pinned(_mm256_dpbusd_avx_epi32(sum, weights, x));
#else
        // These sums may wrap on the way, but a whole block's fit in 16 bits.
        if constexpr (CODEC == INT4) return pinned(X86(add_epi16)(sum, X86(maddubs_epi16)(weights, x)));
#if defined(__AVX512F__)  // a pair fits only if the weights' signs move to the activations
        x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(weights), Bytes{}, x);
#else
        x = _mm256_sign_epi8(x, weights);
#endif
        return pinned(X86(add_epi32)(sum, X86(madd_epi16)(X86(maddubs_epi16)(X86(abs_epi8)(weights), x), X86(set1_epi16)(1))));
#endif
    }

    static INLINE Floats finished(Bytes sum) {
        return to_floats((Ints)(CODEC == INT4 && !HAS_VNNI ? X86(madd_epi16)(sum, X86(set1_epi16)(1)) : sum));
    }

    static INLINE void step(const char* at, const Group& group, const Block* blocks, Int count, Floats* sums) {
        UNROLLED for (int vector = 0; vector < PANEL_VECTORS; vector += WIDTH) {
            Bytes held[QUADS][WIDTH];
            UNROLLED for (int v = 0; v < WIDTH; v++) {
                Words lift = (Words)(excess(CODEC) - group.zeros[vector + v]) * 0x01010101u;
                UNROLLED for (int q = 0; q < QUADS; q++) held[q][v] = quad(at + (vector + v) * VECTOR_BYTES, q, lift);
            }
            in_groups<TALL>(count, [&](auto some, Int first) INLINED {
                constexpr int ROWS = decltype(some)::value;
                const Block* block = blocks + first;
                Bytes dots[ROWS][WIDTH];
                UNROLLED for (int r = 0; r < ROWS; r++)
                    UNROLLED for (int v = 0; v < WIDTH; v++) dots[r][v] = excess(CODEC) ? (Bytes)splat_word(&block[r].offset) : Bytes{};
                UNROLLED for (int q = 0; q < QUADS; q++)
                    UNROLLED for (int r = 0; r < ROWS; r++)
                        UNROLLED for (int v = 0; v < WIDTH; v++)
                            dots[r][v] = add(dots[r][v], held[q][v], (Bytes)splat_word(block[r].codes + 4 * q));
                UNROLLED for (int r = 0; r < ROWS; r++) {
                    Floats *own = sums + block[r].row * PANEL_VECTORS + vector, scale = splat(block[r].scale);
                    UNROLLED for (int v = 0; v < WIDTH; v++) {
                        Floats product = finished(dots[r][v]) * scale;
                        if (SHIFTED) product = fma(-to_floats(group.zeros[vector + v]), splat(block[r].sum), product);
                        own[v] = fma(product, group.scales[vector + v], own[v]);
                    }
                }
            });
        }
    }

    static APART void multiply(const Matrix& shared, const char* at, const Staged& staged, Floats* sums) {
        const Matrix matrix = shared;  // a copy, which no store can change
        const Block* blocks = (const Block*)staged.inputs;
        const int32_t* counts = staged.counts;
        for (Int column = 0; column < matrix.padded_columns;) {
            Group group(matrix, at);
            Int stop = std::min(column + matrix.padded_group, matrix.padded_columns);
            for (; column < stop; column += BLOCK, at += BLOCK_BYTES, blocks += *counts++) {
                fetch_ahead<BLOCK_BYTES>(at);
                step(at, group, blocks, *counts, sums);
            }
        }
    }
};
#endif
