// One token's step of a gated delta net or Mamba-2, on the states where they lie in the cache.
#pragma once
#include "team.h"

// states is [limit, heads, key_size, value_size]. The others are [rows, heads, ...]; layers/scan.py has the formulas.
struct AdvanceStates {
    float* states;
    const Int *reads, *writes;
    const float *queries, *keys, *values, *rates, *log_decays;
    float* output;
    Int limit, rows, heads, key_size, value_size, corrects;

    void run(Team& team) const {
        if (!team.checks(reads, rows, limit) || !team.checks(writes, rows, limit)) return;
        // A beam may write where its siblings have yet to read, so they read a copy.
        std::vector<Int> siblings;
        for (Int row = 0; row < rows; row++)
            if (reads[row] != writes[row] && std::count(writes, writes + rows, reads[row])) siblings.push_back(row);
        Int size = key_size * value_size, padded = round_up(value_size, LANES);
        Scratch scratch((siblings.size() * size + 2 * padded) * sizeof(float));
        float *copies = scratch.take<float>(siblings.size() * size), *sums = scratch.take<float>(2 * padded);
        std::vector<const float*> before(rows);
        team.each(heads, [&](Int head) {
            auto state = [&](Int place) { return states + (place * heads + head) * size; };
            for (Int row = 0; row < rows; row++) before[row] = state(reads[row]);
            float* copy = copies;
            for (Int row : siblings) std::copy_n(before[row], size, copy), before[row] = copy, copy += size;
            for (Int row = 0; row < rows; row++) advance(row * heads + head, before[row], state(writes[row]), sums, sums + padded);
        });
    }

    APART void advance(Int at, const float* before, float* after, float* update, float* answer) const {
        const float *query = queries + at * key_size, *key = keys + at * key_size;
        Int size = value_size;
        Floats decay = splat(std::exp(log_decays[at]));
        for (Int d = 0; d < size; d += LANES) store(update + d, Floats{}), store(answer + d, Floats{});
        for (Int k = 0; k < key_size && corrects; k++) {
            Floats weight = splat(key[k]);
            for (Int d = 0; d < size; d += LANES) store(update + d, fma(load(before + k * size + d, size - d), weight, load(update + d)));
        }
        for (Int d = 0; d < size; d += LANES)
            store(update + d, fma(-decay, load(update + d), load(values + at * size + d, size - d)) * rates[at]);
        for (Int k = 0; k < key_size; k++) {
            Floats written = splat(key[k]), read = splat(query[k]);
            for (Int d = 0; d < size; d += LANES) {
                Floats cell = fma(load(update + d), written, load(before + k * size + d, size - d) * decay);
                store(after + k * size + d, cell, size - d);
                store(answer + d, fma(cell, read, load(answer + d)));
            }
        }
        std::copy_n(answer, size, output + at * size);
    }
};
