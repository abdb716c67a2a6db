// Operations on dense float32 tensors of [rows, size], in which a thread touches only its own rows.
#pragma once
#include "team.h"

struct Rows {
    Int rows, size;

    // Calls `visit(row, index, left)` for each vector, of whose row `left` items remain.
    template <typename Visit>
    INLINE void each(const Team& team, Visit visit) const {
        Int count = size;
        for (auto [row, stop] = team.share(rows); row < stop; row++)
            for (Int d = 0; d < count; d += LANES) visit(row, row * count + d, count - d);
    }
};

template <bool MULTIPLIES>
struct Pairwise : Rows {
    const float *a, *b;
    float* output;

    void run(Team& team) const {
        each(team, [a = a, b = b, output = output](Int, Int at, Int left) {
            Floats x = load(a + at, left), y = load(b + at, left);
            store(output + at, MULTIPLIES ? x * y : x + y, left);
        });
    }
};

// x * sigmoid(linear * x + cubic * x^3), which is SiLU, or GELU's approximation by tanh.
struct Activation {
    double linear, cubic;

    INLINE Floats operator()(Floats x) const { return x / (1 + exponential(x * fma(splat(-cubic) * x, x, splat(-linear)))); }
};

struct Activate : Rows {
    const float* input;
    float* output;
    Activation activation;

    void run(Team& team) const {
        each(team, [input = input, output = output, activate = activation](Int, Int at, Int left) {
            store(output + at, activate(load(input + at, left)), left);
        });
    }
};

struct Narrow : Rows {
    const float* input;
    Half* output;

    void run(Team& team) const {
        each(team, [&](Int, Int at, Int left) { store(output + at, narrow(load(input + at, left)), left); });
    }
};

// input is [rows, count, size], and weights [rows, count].
struct WeightedSum : Rows {
    const float *input, *weights;
    float* output;
    Int count;

    void run(Team& team) const {
        each(team, [&](Int row, Int at, Int left) {
            Floats sum = {};
            for (Int n = row * count; n < (row + 1) * count; n++)
                sum = fma(load(input + (n + 1) * size - left, left), splat(weights[n]), sum);
            store(output + at, sum, left);
        });
    }
};

struct RmsNorm : Rows {
    const float *input, *weight;
    float* output;
    double eps;

    void run(Team& team) const {
        for (auto [row, stop] = team.share(rows); row < stop; row++) {
            const float* x = input + row * size;
            Floats squares = {};
            for (Int d = 0; d < size; d += LANES) {
                Floats value = load(x + d, size - d);
                squares = fma(value, value, squares);
            }
            float scale = 1 / std::sqrt(total(squares) / size + (float)eps);
            for (Int d = 0; d < size; d += LANES)
                store(output + row * size + d, load(x + d, size - d) * scale * load(weight + d, size - d), size - d);
        }
    }
};

// A row holds `heads` heads of `size`, whose two halves, or else whose neighbours, are turned. cos and sin are [rows, size].
struct Rotate : Rows {
    const float *input, *cos, *sin;
    float* output;
    Int heads, turns_neighbours;

    void run(Team& team) const {
        Floats signs = (lane_numbers(EVERY_LANE) & 1) == 1 ? splat(1) : splat(-1);
        for (auto [row, stop] = team.share(rows); row < stop; row++)
            for (Int head = row * heads, half = size / 2; head < (row + 1) * heads; head++) {
                const float *x = input + head * size, *c = cos + row * size, *s = sin + row * size;
                auto turn = [=, y = output + head * size](Int d, Floats other, Int left) {
                    store(y + d, fma(load(x + d, left), load(c + d, left), other * load(s + d, left)), left);
                };
                for (Int d = 0; d < size && turns_neighbours; d += LANES) {
                    Floats own = load(x + d, size - d), odd = alternate<1, true>(own, own, EVERY_LANE);
                    turn(d, alternate<1, false>(odd, own, EVERY_LANE) * signs, size - d);
                }
                for (Int d = 0; d < half && !turns_neighbours; d += LANES)
                    turn(d, -load(x + half + d, half - d), half - d), turn(half + d, load(x + d, half - d), half - d);
            }
    }
};

// Each row's highest value, and the first place of it. As in torch, a NaN is higher than any number.
struct Highest : Rows {
    const float* input;
    float* values;
    Int* places;

    void run(Team& team) const {
        for (auto [row, stop] = team.share(rows); row < stop; row++) {
            const float* x = input + row * size;
            auto at = [&](Int d) { return d + LANES <= size ? load(x + d) : size < LANES ? splat(x[0]) : load(x + size - LANES); };
            Floats highest = at(0), faults = {};
            for (Int d = 0; d < size; d += LANES) highest = larger(at(d), highest), faults = at(d) == at(d) ? faults : splat(1);
            float best = largest(highest);
            Int place = 0;
            if (largest(faults) > 0 || size < LANES) {
                for (Int d = 1; d < size && x[place] == x[place]; d++) place = x[d] <= x[place] ? place : d;
                best = x[place];
            } else if (places) {
                while (largest(at(place)) < best) place += LANES;
                while (x[place] < best) place++;
            }
            if (values) values[row] = best;
            if (places) places[row] = place;
        }
    }
};

// Rows of `size` bytes, in order or by indices, which must be below `limit`.
struct CopyRows : Rows {
    const char* source;
    const Int* from;
    char* target;
    Int limit;

    void run(Team& team) const {
        auto [first, stop] = team.share(rows);
        if (from && !team.checks(from + first, stop - first, limit)) return;
        for (Int row = first; row < stop; row++) std::memmove(target + row * size, source + (from ? from[row] : row) * size, size);
    }
};

// The reverse. Indices may repeat, so a run of the target's rows belongs to one thread, and the last row to go there stays.
struct PutRows : Rows {
    const char* source;
    char* target;
    const Int* to;
    Int limit, is_few;

    static constexpr Int RUN = 32;

    void run(Team& team) const {
        if ((is_few && team.rank) || !team.checks(to, rows, limit)) return;
        for (Int row = 0; row < rows; row++)
            if (is_few || to[row] / RUN % team.size == team.rank) std::memmove(target + to[row] * size, source + row * size, size);
    }
};
