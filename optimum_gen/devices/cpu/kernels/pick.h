// Samples one token a row, as sampling/functions.py does. Nothing is sorted, and few tokens get their noise in full.
#pragma once
#include "logits.h"

struct Pick : Rows {
    struct Numbers {
        float temperature, top_p, min_p, penalty;
    };
    struct Integers {
        int32_t samples, bans_eos, top_k, keys[4];
    };
    static constexpr int32_t HALF_BITS = 15, HALF_MASK = (1 << HALF_BITS) - 1, MULTIPLIERS[] = {40503, 52429, 47989, 60493};

    const float* logits;
    const Numbers* numbers;
    const Integers* integers;
    const uint8_t *seen, *banned, *is_eos;
    const int32_t* halves;  // [2, size]
    Int* tokens;
    Int not_finite, all_banned;  // what a faulty row gets

    void run(Team& team) const {
        Scratch scratch(2 * round_up(size, LANES) * sizeof(float));
        float *scores = scratch.take<float>(round_up(size, LANES)), *weights = scratch.take<float>(round_up(size, LANES));
        for (auto [row, stop] = team.share(rows); row < stop; row++) tokens[row] = pick(row, scores, weights);
    }

    Int pick(Int row, float* scores, float* weights) const {
        auto [temperature, top_p, min_p, penalty] = numbers[row];
        const Integers& own = integers[row];
        Floats highest = splat(-INFINITY), best = highest;
        for (Int d = 0, at = row * size; d < size; d += LANES, at += LANES) {
            Floats x = load_logits(logits + at, size - d);
            highest = larger(x == x ? x : splat(INFINITY), highest);
            x = penalized(x, load_flags(seen + at, size - d), penalty);
            x = (load_flags(banned + at, size - d) | (load_flags(is_eos + d, size - d) & own.bans_eos)) != 0 ? splat(-INFINITY) : x;
            store(scores + d, x), best = larger(x, best);
        }
        float peak = largest(best);
        if (!std::isfinite(largest(highest))) return not_finite;
        if (peak == -INFINITY) return all_banned;
        if (!own.samples) return std::find(scores, scores + size, peak) - scores;

        for (Int d = 0; d < size; d += LANES) store(scores + d, (load(scores + d) - peak) / temperature), store(weights + d, splat(1));
        float cutoff = own.top_k ? threshold(scores, weights, own.top_k) : -FLT_MAX;
        for (Int d = 0; d < size; d += LANES) store(weights + d, load(scores + d) >= cutoff ? exponential(load(scores + d)) : Floats{});
        if (top_p < 1) cutoff = std::max(cutoff, threshold(scores, weights, top_p * weight_from(scores, weights, cutoff)));
        return draw(scores, weights, std::max(cutoff, std::log(min_p)), own.keys);
    }

    float weight_from(const float* scores, const float* weights, float cutoff) const {
        Floats sum = {};
        for (Int d = 0; d < size; d += LANES) sum += load(scores + d) >= cutoff ? load(weights + d) : Floats{};
        return total(sum);
    }

    // The highest score at and above which the weights add up to `needed`. A float's bits are ordered as its size is.
    float threshold(const float* scores, const float* weights, float needed) const {
        int32_t low = 0, high = 0x7F7FFFFF;
        while (low < high) {
            int32_t middle = low + (high - low) / 2;
            weight_from(scores, weights, -load<float>(&middle)) >= needed ? high = middle : low = middle + 1;
        }
        return -load<float>(&low);
    }

    // A token wins with the highest weight / -log(1 - uniform), which is at most weight / uniform.
    Int draw(const float* scores, const float* weights, float cutoff, const int32_t* keys) const {
        Int token = 0;
        float best = -INFINITY, bar = 0;
        for (Int d = 0; d < size; d += LANES) {
            Ints left = load<Ints>(halves + d, size - d), right = load<Ints>(halves + size + d, size - d);
            UNROLLED for (int round = 0; round < 4; round++)
                left = std::exchange(right, left ^ ((right ^ keys[round]) * MULTIPLIERS[round] >> 8 & HALF_MASK));
            Floats uniform = smaller((to_floats(right << HALF_BITS | left) + 0.5f) * 0x1p-30f, splat(1 - 0x1p-24f));
            Floats lead = load(scores + d) >= cutoff ? load(weights + d) - bar * uniform : splat(-1);
            if (largest(lead) < 0) continue;
            for (int lane = 0; lane < LANES; lane++) {
                float noisy = lead[lane] < 0 ? -INFINITY : scores[d + lane] - std::log(-std::log1p(-uniform[lane]));
                if (noisy > best) best = noisy, bar = 0.999f * std::exp(noisy), token = d + lane;
            }
        }
        return token;
    }
};
