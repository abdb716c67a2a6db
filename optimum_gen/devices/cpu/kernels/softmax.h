// A softmax that is taken span by span.
//
// Each span gives a query a part: its own softmax, not yet divided. Parts are joined in the order of their positions.
// Scores count in powers of two.
#pragma once
#include "vectors.h"

constexpr float LOG2_E = 1.44269504f;

// 2^x for x <= 0. It is exactly 0 far below zero, and keeps a NaN. Unless EXACT, it is good to 3e-6.
template <bool EXACT = true>
INLINE Floats power_of_two(Floats x) {
    constexpr float WHOLE = 12582912.f + 127;  // adding 1.5 * 2^23 rounds, and leaves the exponent in the low bits
    constexpr float FINE[] = {1.53533628e-4f, 1.33988752e-3f, 9.61843736e-3f, 5.55033247e-2f, 0.240226479f, 0.693147203f};
    constexpr float COARSE[] = {9.58285417e-3f, 5.59064314e-2f, 0.240240986f, 0.693124193f};
    const float* terms = EXACT ? FINE : COARSE;
    Floats clamped = larger(splat(-127.f), x), shifted = clamped + WHOLE, rest = clamped - (shifted - WHOLE);
    Floats series = splat(terms[0]);
    UNROLLED for (int n = 1; n < (EXACT ? 6 : 4); n++) series = fma(series, rest, splat(terms[n]));
    return fma(series, rest, splat(1)) * (Floats)((Words)shifted << 23);
}

// For a query in each lane: the sum of its weights, and the score that has a weight of one.
struct Tallies {
    Floats sum, best;

    struct Shares {
        Floats keep, add;  // the factors of the weighted values so far, and of the part's
    };

    INLINE Shares join(Tallies part) {
        auto is_empty = part.sum == 0;
        Floats highest = is_empty ? best : larger(part.best, best);
        Shares shares = {power_of_two(best - highest), is_empty ? Floats{} : power_of_two(part.best - highest)};
        sum = fma(part.sum, shares.add, sum * shares.keep), best = highest;
        return shares;
    }
};

INLINE Floats joined(Floats whole, Floats part, float keep, float add) { return fma(part, splat(add), whole * keep); }
