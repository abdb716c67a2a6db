// Rows of activations times a panel of float32 or bfloat16 weights, with every sum in a register.
#pragma once
#include "matrix.h"

// Each format says how it keeps activations, and how many inputs a word of weights holds.
struct Float32 {
    using Weight = float;
    using Input = float;
    static constexpr int PER_WORD = 1, TURNS = 1;
    static INLINE Floats keep(Floats inputs) { return inputs; }
    static INLINE Floats add(Floats sum, const Input* x, Words words, int) { return fma(splat(*x), (Floats)words, sum); }
};

struct WidenedHalves {
    using Weight = Half;
    using Input = float;
    static constexpr int PER_WORD = 2, TURNS = 2;
    static INLINE Floats keep(Floats inputs) { return inputs; }
    static INLINE Floats add(Floats sum, const Input* x, Words words, int turn) {
        return fma(splat(x[turn]), (Floats)(turn ? words & 0xFFFF0000u : words << 16), sum);
    }
};

#if defined(__AVX512BF16__)
struct RoundedHalves {
    using Weight = Half;
    using Input = Half;
    static constexpr int PER_WORD = 2, TURNS = 1;
    static INLINE Halves keep(Floats inputs) { return (Halves)_mm512_cvtneps_pbh(inputs); }
    static INLINE Floats add(Floats sum, const Input* x, Words words, int) {
        return _mm512_dpbf16_ps(sum, (__m512bh)words, (__m512bh)splat_word(x));
    }
};
#else
using RoundedHalves = WidenedHalves;  // rounding would gain nothing
#endif

// `words` rows of `panel` meet the inputs from `first` on. A row's PANEL sums go `stride` after the last row's.
struct DensePanel {
    const char* panel;
    Int first, words, ahead = AHEAD;

    template <typename Format, int ROWS>
    INLINE void tile(const char* const* inputs, float* sums, Int stride) const {
        constexpr int WIDTH = std::min(ROWS <= 2 ? 4 : 2, PANEL_VECTORS);
        const typename Format::Input* x[ROWS];
        UNROLLED for (int r = 0; r < ROWS; r++) x[r] = (const typename Format::Input*)inputs[r] + first;
        for (int vector = 0; vector < PANEL_VECTORS; vector += WIDTH) {
            Floats held[ROWS][WIDTH];
            UNROLLED for (int n = 0; n < ROWS * WIDTH; n++) held[n / WIDTH][n % WIDTH] = Floats{};
            const char* at = panel + vector * VECTOR_BYTES;
            for (Int k = 0, stop = words * Format::PER_WORD; k < stop; k += Format::PER_WORD, at += WORD_ROW) {
                fetch_ahead<WIDTH * VECTOR_BYTES>(at, ahead);
                UNROLLED for (int turn = 0; turn < Format::TURNS; turn++) {
                    asm("" : "+r"(at));  // each turn loads the words again, rather than spill sums to keep them
                    UNROLLED for (int r = 0; r < ROWS; r++)
                        UNROLLED for (int v = 0; v < WIDTH; v++)
                            held[r][v] = Format::add(held[r][v], x[r] + k, load<Words>(at + v * VECTOR_BYTES), turn);
                }
            }
            UNROLLED for (int n = 0; n < ROWS * WIDTH; n++)
                *(Floats*)(sums + n / WIDTH * stride + (vector + n % WIDTH) * LANES) = held[n / WIDTH][n % WIDTH];
        }
    }
};

template <typename Format, typename Panel>
APART void multiply_in_tiles(const Panel& panel, const char* const* inputs, Int rows, float* sums, Int stride) {
    constexpr int TALL = LANES == 16 ? 8 : 5;
    for (Int taken; rows; rows -= taken, inputs += taken, sums += taken * stride) {
        taken = rows >= TALL && rows != TALL + 2 ? TALL : std::min<Int>(rows, 4);
        if (taken == TALL) panel.template tile<Format, TALL>(inputs, sums, stride);
        else if (taken == 4) panel.template tile<Format, 4>(inputs, sums, stride);
        else if (taken == 3) panel.template tile<Format, 3>(inputs, sums, stride);
        else if (taken == 2) panel.template tile<Format, 2>(inputs, sums, stride);
        else panel.template tile<Format, 1>(inputs, sums, stride);
    }
}
