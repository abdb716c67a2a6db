// What the sampler does to whole rows of logits, beside picking. sampling/functions.py has the same in torch.
#pragma once
#include "rows.h"

typedef uint8_t Flags __attribute__((vector_size(LANES)));

INLINE Ints load_flags(const uint8_t* flags, Int left) {
    Flags some = load<Flags>(flags, left);
    return load_bytes((const char*)&some);
}

// Beyond the row's end are tokens that cannot be.
INLINE Floats load_logits(const float* logits, Int left) {
    return left >= LANES ? load(logits) : lane_numbers(EVERY_LANE) < (int32_t)left ? load(logits, left) : splat(-INFINITY);
}

INLINE Floats penalized(Floats logits, Ints is_seen, float penalty) { return is_seen != 0 ? (logits < 0 ? logits * penalty : logits / penalty) : logits; }

// output is [rows, 2 + 2 * count]: the token's log-probability, whether it is the likeliest, the best ids and theirs.
struct Describe : Rows {
    const float* logits;
    const Int* tokens;
    float* output;
    Int count;

    void run(Team& team) const {
        if (!team.checks(tokens, rows, size)) return;
        for (auto [row, stop] = team.share(rows); row < stop; row++) {
            const float* x = logits + row * size;
            float *own = output + row * (2 + 2 * count), *ids = own + 2, *best = ids + count;
            find_best(x, ids, best);
            const float peak = best[0];
            double sum = 0;
            for (Int first = 0; first < size; first += 64 * LANES) {  // in pieces, so that a long row loses no precision
                Floats piece = {};
                for (Int d = first; d < std::min(first + 64 * LANES, size); d += LANES) piece += exponential(load_logits(x + d, size - d) - peak);
                sum += total(piece);
            }
            const float log_sum = std::log(sum);
            own[0] = x[tokens[row]] - peak - log_sum, own[1] = ids[0] == tokens[row];
            for (Int n = 0; n < count; n++) best[n] = best[n] - peak - log_sum;
        }
    }

    // Falling, and the first of equals first. Few vectors hold a logit that is among the best so far.
    void find_best(const float* x, float* ids, float* best) const {
        auto insert = [&](Int token, Int place) {
            for (; place > 0 && x[token] > best[place - 1]; place--) best[place] = best[place - 1], ids[place] = ids[place - 1];
            best[place] = x[token], ids[place] = token;
        };
        for (Int token = 0; token < count; token++) insert(token, token);
        for (Int first = count; first < size; first += 4 * LANES) {
            Floats highest = splat(-INFINITY);
            UNROLLED for (int d = 0; d < 4 * LANES; d += LANES) highest = larger(load_logits(x + first + d, size - first - d), highest);
            if (!(largest(highest) > best[count - 1])) continue;
            for (Int token = first; token < std::min(first + 4 * LANES, size); token++)
                if (x[token] > best[count - 1]) insert(token, count - 1);
        }
    }
};

// Applies the biases and penalties in place, and keeps the logits as they were in `unpenalized`.
// The tables are [limit, size], and each row has its own row of them.
struct Penalize : Rows {
    struct Numbers {
        float repetition, frequency, presence;
    };
    float *logits, *unpenalized;
    const Numbers* numbers;
    const Int* table_rows;
    const uint8_t* seen;
    const int32_t* counts;
    const float* biases;
    Int limit;

    void run(Team& team) const {
        if (!team.checks(table_rows, rows, limit)) return;
        each(team, [&](Int row, Int at, Int left) {
            Int own = at + (table_rows[row] - row) * size;
            Floats x = load(logits + at, left), count = to_floats(load<Ints>(counts + own, left));
            store(unpenalized + at, x, left);
            x = penalized(x + load(biases + own, left), load_flags(seen + own, left), numbers[row].repetition);
            store(logits + at, x - count * numbers[row].frequency - smaller(count, splat(1)) * numbers[row].presence, left);
        });
    }
};

// Each row's likeliest token that is not banned.
struct LikeliestAllowed : Rows {
    const float* logits;
    const uint8_t* banned;
    Int* tokens;
    Int not_finite, all_banned;  // what a faulty row gets

    void run(Team& team) const {
        for (auto [row, stop] = team.share(rows); row < stop; row++) {
            Floats highest = splat(-INFINITY), best = highest;
            Ints places = {};
            for (Int d = 0, at = row * size; d < size; d += LANES, at += LANES) {
                Floats x = load_logits(logits + at, size - d);
                highest = larger(x == x ? x : splat(INFINITY), highest);
                x = load_flags(banned + at, size - d) != 0 ? splat(-INFINITY) : x;
                places = x > best ? lane_numbers(EVERY_LANE) + (int32_t)d : places, best = larger(x, best);
            }
            float peak = largest(best), first = -largest(best == peak ? -to_floats(places) : splat(-INFINITY));
            tokens[row] = !std::isfinite(largest(highest)) ? not_finite : peak == -INFINITY ? all_banned : (Int)first;
        }
    }
};
