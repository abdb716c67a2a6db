// A gated delta net's or Mamba-2's recurrence, on the states where they lie in the cache, and the convolution before it.
#pragma once
#include "rows.h"

// states is [limit, heads, key_size, value_size]. queries and keys are [rows, width, groups, key_size], and the others
// [rows, width, heads, ...]. layers/scan.py has the formulas. Tokens go one by one, so a chunk's length changes no bit.
struct AdvanceStates {
    float* states;
    const Int *reads, *writes;
    const float *queries, *keys, *values, *rates, *log_decays;
    float* output;
    Int limit, rows, width, heads, groups, key_size, value_size, corrects;

    static constexpr int WIDE = 4;  // vectors of a state's columns, which stay in the L1 cache from token to token

    void run(Team& team) const {
        if (!team.checks(reads, rows, limit) || !team.checks(writes, rows, limit)) return;
        // A beam may write where its siblings have yet to read, so they read a copy.
        std::vector<Int> siblings;
        for (Int row = 0; row < rows; row++)
            if (reads[row] != writes[row] && std::count(writes, writes + rows, reads[row])) siblings.push_back(row);
        Int size = key_size * value_size;
        float* copies = Scratch(siblings.size() * size * sizeof(float)).take<float>(siblings.size() * size);
        std::vector<const float*> before(rows);
        team.each(heads, [&](Int head) {
            auto state = [&](Int place) { return states + (place * heads + head) * size; };
            for (Int row = 0; row < rows; row++) before[row] = state(reads[row]);
            float* copy = copies;
            for (Int row : siblings) std::copy_n(before[row], size, copy), before[row] = copy, copy += size;
            for (Int row = 0; row < rows; row++) advance_from<WIDE>(0, row, head, before[row], state(writes[row]));
        });
    }

    template <int VECTORS>
    void advance_from(Int first, Int row, Int head, const float* before, float* after) const {
        for (; first + (VECTORS > 1 ? VECTORS * LANES : 1) <= value_size; first += VECTORS * LANES) advance<VECTORS>(row, head, first, before, after);
        if constexpr (VECTORS > 1) advance_from<VECTORS - 1>(first, row, head, before, after);
    }

    // VECTORS of the state's columns, from `first` on.
    template <int VECTORS>
    APART void advance(Int row, Int head, Int first, const float* before, float* after) const {
        const Int size = value_size, depth = key_size, left = VECTORS > 1 ? LANES : size - first;
        before += first, after += first;
        for (Int token = row * width; token < (row + 1) * width; token++, before = after) {
            const Int at = token * heads + head, of_group = (token * groups + head / (heads / groups)) * depth;
            const float *query = queries + of_group, *key = keys + of_group;
            Floats decay = splat(std::exp(log_decays[at])), update[VECTORS] = {}, answer[VECTORS] = {};
            for (Int k = 0; k < depth && corrects; k++)
                UNROLLED for (int v = 0; v < VECTORS; v++) update[v] = fma(load(before + k * size + v * LANES, left), splat(key[k]), update[v]);
            UNROLLED for (int v = 0; v < VECTORS; v++)
                update[v] = fma(-decay, update[v], load(values + at * size + first + v * LANES, left)) * rates[at];
            for (Int k = 0; k < depth; k++) {
                Floats written = splat(key[k]), read = splat(query[k]);
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    if (width == 1) __builtin_prefetch(before + k * size + v * LANES + 1024, 0, 2);
                    Floats cell = fma(update[v], written, load(before + k * size + v * LANES, left) * decay);
                    store(after + k * size + v * LANES, cell, left);
                    answer[v] = fma(cell, read, answer[v]);
                }
            }
            UNROLLED for (int v = 0; v < VECTORS; v++) store(output + at * size + first + v * LANES, answer[v], left);
        }
    }
};

// A causal convolution of each channel by itself, then SiLU.
// window is [rows, taps - 1 + width, channels], weights [channels, taps] and output [rows, width, channels].
struct Convolve {
    const float *window, *weights, *bias;
    float* output;
    Int rows, width, channels, taps;

    void run(Team& team) const {
        constexpr Int RUN = 16 * LANES;  // channels
        float* by_tap = Scratch(taps * RUN * sizeof(float)).take<float>(taps * RUN);
        team.each(divide_up(channels, RUN), [&](Int task) {
            const Int first = task * RUN, count = std::min(RUN, channels - first);
            for (Int tap = 0; tap < taps; tap++)
                for (Int c = 0; c < RUN; c++) by_tap[tap * RUN + c] = c < count ? weights[(first + c) * taps + tap] : 0;
            for (Int token = 0; token < rows * width; token++) {
                const float* x = window + (token + token / width * (taps - 1)) * channels + first;
                for (Int c = 0; c < count; c += LANES) {
                    Floats sum = bias ? load(bias + first + c, count - c) : Floats{};
                    for (Int tap = 0; tap < taps; tap++) sum = fma(load(x + tap * channels + c, count - c), load(by_tap + tap * RUN + c), sum);
                    store(output + token * channels + first + c, Activation{1, 0}(sum), count - c);
                }
            }
        });
    }
};
