// Adds each row's own LoRA adapter to its output, and reads no other.
#pragma once
#include "team.h"

// output is [rows, width, outputs], down [ranks, inputs] and up [ranks, outputs].
// A row's ranks are looked up in `owners`, which is sorted, so no number in `chosen` leads outside them.
struct AddAdapters {
    const float* input;
    const void *down, *up;
    const Int *owners, *chosen;
    float* output;
    Int rows, width, ranks, inputs, outputs, is_bfloat16;

    // RANKS ranks at a time while there are that many. The next ones are fetched meanwhile.
    template <int RANKS, typename Weight>
    void add(const float* x, float* y, Int first, Int stop) const {
        for (; first + RANKS <= stop; first += RANKS) {
            const Weight *a = (const Weight*)down + first * inputs, *b = (const Weight*)up + first * outputs;
            Floats low[RANKS] = {};
            auto lower = [&](Int d, Int left) __attribute__((always_inline)) {
                UNROLLED for (int k = 0; k < RANKS; k++) {
                    __builtin_prefetch(a + RANKS * (inputs + d) + k * LANES);
                    low[k] = fma(load(x + d, left), load_wide(a + k * inputs + d, left), low[k]);
                }
            };
            auto raise = [&](Int d, Int left) __attribute__((always_inline)) {
                Floats sum = load(y + d, left);
                UNROLLED for (int k = 0; k < RANKS; k++) {
                    __builtin_prefetch(b + RANKS * (outputs + d) + k * LANES);
                    sum = fma(low[k], load_wide(b + k * outputs + d, left), sum);
                }
                store(y + d, sum, left);
            };
            along(inputs, lower);
            UNROLLED for (int k = 0; k < RANKS; k++) low[k] = splat(total(low[k]));
            along(outputs, raise);
        }
        if constexpr (RANKS > 1) add<1, Weight>(x, y, first, stop);
    }

    template <typename Visit>
    static INLINE void along(Int size, Visit visit) {
        Int d = 0;
        for (; d + LANES <= size; d += LANES) visit(d, LANES);
        if (d < size) visit(d, size - d);
    }

    void run(Team& team) const {
        // The rows of one adapter go to one thread, which fetches it once.
        Int *sorted = Scratch(rows * sizeof(Int)).take<Int>(rows), count = 0;
        for (const Int* own = owners; own < owners + ranks; own = std::upper_bound(own, owners + ranks, *own))
            for (Int row = 0; row < rows; row++)
                if (chosen[row] == *own && count < rows) sorted[count++] = row;
        team.each(count * width, [&](Int task) {
            Int row = sorted[task / width], token = row * width + task % width;
            auto [first, stop] = std::equal_range(owners, owners + ranks, chosen[row]);
            auto method = is_bfloat16 ? &AddAdapters::add<4, Half> : &AddAdapters::add<4, float>;
            (this->*method)(input + token * inputs, output + token * outputs, first - owners, stop - owners);
        });
    }
};
